"""A copy of a backbone for serving: in any precision, with its adaptable weights as arguments."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.nn import functional

from trustlora.engine.packed import PackedTensors
from trustlora.engine.shortcuts import fold_batch_norms, skip_unread_tokens
from trustlora.lora.mix import Mix
from trustlora.model.backbone import Backbone
from trustlora.model.heads import embed
from trustlora.model.network import Network

Outputs = tuple[Tensor, ...]
"""What a head reads: features `(n, width)`, and for a text head patches `(n, patches, width)`."""


class Branch(NamedTuple):
    """One layer's unmerged adapters: y = W·x + B·(c ⊙ A·x).

    Several adapters' factors lie side by side: `a` is `(r, in, ...)`, `b` is `(out, r)`, and `c` is
    `(n, r)`, with a row for each image.
    """

    a: Tensor
    b: Tensor
    c: Tensor


class FastNetwork(nn.Module):
    """A network less its head, from 8-bit pixels `(n, size, size, 3)` to `Outputs`.

    So the versions on one backbone can share it. One thread at a time may use it, and `twin` gives
    another thread its own.
    """

    def __init__(self, network: Network, dtype: torch.dtype, layout: torch.memory_format) -> None:
        super().__init__()
        self.dtype, self.device, self._layout = dtype, network.device, layout
        self.size = network.preprocessing.input_size
        self._mean, self._std = network.mean, network.std
        self._with_patches = network.head.reads_patches
        self._exact = {n: network.backbone.layer(n).weight.data for n in network.backbone.layers}
        backbone, self.scales = _shortened_copy(network)
        self.backbone = backbone.to(dtype=dtype, memory_format=layout)  # type: ignore[call-overload]
        blank = torch.zeros(1, 3, self.size, self.size, dtype=dtype, device=self.device)
        _fix_positions(backbone, blank)
        self._layers = {name: backbone.layer(name) for name in backbone.layers}
        self.base = self.pack({name: layer.weight.data for name, layer in self._layers.items()})
        # The hooks hold this and not `self`, so that an unloaded network is freed at once.
        self._branches: dict[str, Branch] = {}
        for name, layer in self._layers.items():
            del layer.weight  # A plain attribute from here on, which is far quicker to set.
            layer.register_forward_hook(partial(_add_branch, self._branches, name))
        self.eval()
        probe = self(blank.permute(0, 2, 3, 1), self.base.views, {})
        self.row_shapes = [output.shape[1:] for output in probe]
        """The shape of one image's row in each output."""

    def twin(self) -> Self:
        """A copy for another thread, which shares this one's tensors."""
        shared = (self.base, self._exact, self.scales, *self.parameters(), *self.buffers())
        return copy.deepcopy(self, {id(thing): thing for thing in shared})

    def forward(
        self, pixels: Tensor, weights: Mapping[str, Tensor], branches: Mapping[str, Branch]
    ) -> Outputs:
        images = (pixels.permute(0, 3, 1, 2).float() - self._mean) / self._std
        try:
            self._use(weights, branches)
            return embed(self.backbone, images.to(self.dtype), with_patches=self._with_patches)
        finally:
            self._use(self.base.views, {})  # Or evicted weights would stay in memory.

    def blank(self, like: Mapping[str, Tensor]) -> PackedTensors:
        """Uninitialised tensors shaped like these, in this network's precision and layout."""
        return PackedTensors.empty(like, self.dtype, self.device, self._layout)

    def pack(self, tensors: Mapping[str, Tensor]) -> PackedTensors:
        return self.blank(tensors).filled(tensors)

    def merge_into(self, merged: PackedTensors, mix: Mix) -> Iterator[None]:
        """Writes a mix's weights into `merged`, and yields after each layer.

        Each is computed in float32 from the untouched base, and then cast once.
        """
        for name, weight in self._exact.items():
            merged.views[name].copy_(self.scaled(name, mix.merge({name: weight}).get(name, weight)))
            yield

    def scaled(self, layer: str, rows: Tensor) -> Tensor:
        """A weight, or a B, times the scale of any BatchNorm that was folded into its layer."""
        if (scale := self.scales.get(layer)) is None:
            return rows
        return rows.to(self.device) * scale.view(-1, *[1] * (rows.ndim - 1))

    def _use(self, weights: Mapping[str, Tensor], branches: Mapping[str, Branch]) -> None:
        self._branches.clear()
        self._branches.update(branches)
        for name, layer in self._layers.items():
            vars(layer)["weight"] = weights[name]


def _add_branch(
    branches: Mapping[str, Branch],
    name: str,
    layer: nn.Module,
    inputs: tuple[Tensor],
    output: Tensor,
) -> Tensor:
    if (branch := branches.get(name)) is None:
        return output
    a, b, c = branch
    if isinstance(layer, nn.Conv2d):
        narrow = layer._conv_forward(inputs[0], a, None) * c[:, :, None, None]
        if is_tracing() or not output.permute(0, 2, 3, 1).is_contiguous():
            return output + functional.conv2d(narrow, b[:, :, None, None])
        rows, narrow = output.permute(0, 2, 3, 1), narrow.permute(0, 2, 3, 1)
    else:
        # By image, however many tokens or windows each has.
        narrow = functional.linear(inputs[0], a).reshape(c.shape[0], -1, c.shape[1]) * c[:, None]
        if is_tracing() or not output.is_contiguous():
            return output + functional.linear(narrow, b).reshape_as(output)
        rows = output
    # In place, since a second tensor of the output's size costs more than the product.
    rows.flatten(0, -2).addmm_(narrow.flatten(0, -2), b.T)
    return output


def _fix_positions(backbone: Backbone, probe: Tensor) -> None:
    """Caches the resized position embeddings, which transformers computes on every pass."""
    name, results = "interpolate_pos_encoding", {}

    def noting(module: nn.Module, resize: Callable[..., Tensor], *arguments: object) -> Tensor:
        results[module] = resize(*arguments)
        return results[module]

    if owners := [m for m in backbone.modules() if callable(getattr(type(m), name, None))]:
        for module in owners:
            vars(module)[name] = partial(noting, module, getattr(module, name))
        backbone(probe)
        for module in owners:
            del vars(module)[name]
        for module, positions in results.items():
            vars(module)[name] = lambda *_, fixed=positions: fixed


def _shortened_copy(network: Network) -> tuple[Backbone, dict[str, Tensor]]:
    backbone, size = copy.deepcopy(network.backbone), network.preprocessing.input_size
    probe = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = backbone(probe := probe.to(network.device))
    if not network.head.reads_patches:
        skip_unread_tokens(backbone, probe, expected)
    scales = fold_batch_norms(backbone, probe)
    if not scales or (backbone(probe) - expected).norm() <= 1e-3 * expected.norm():
        return backbone, scales
    return copy.deepcopy(network.backbone), {}
