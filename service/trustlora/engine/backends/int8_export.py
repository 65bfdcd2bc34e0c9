"""The network as an ONNX graph for one image, with its linear layers in int8.

Weights are constant, with a scale for each output channel. Activations get their scale from the
image that is being run. The adapters' factors are inputs, and their small products stay in float32.

Tables that are made on this arithmetic are stored, so a change to it needs new names for
`Table.int8_key` and for those tables' arrays.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trustlora.engine.backends.onnx_export import (
    PIXELS,
    branch_inputs,
    idle_branch,
    output_shapes,
    trace,
)
from trustlora.engine.fast_network import Branch, FastNetwork, Outputs

_LEVELS = 127


class QuantisedProduct(torch.autograd.Function):
    """Stands for ONNX Runtime's `DynamicQuantizeMatMul` in a trace, which needs only its shape."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, *_: Tensor) -> Tensor:
        return rows.new_zeros(len(rows), weight.shape[1])

    @staticmethod
    def symbolic(graph: Any, rows: Any, weight: Any, *more: Any) -> Any:
        shape = [rows.type().sizes()[0], weight.type().sizes()[1]]
        product = graph.op("com.microsoft::DynamicQuantizeMatMul", rows, weight, *more)
        return product.setType(rows.type().with_sizes(shape))


def quantise(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A weight `(out, in)` as signed levels `(in, out)`, with scales and zero points `(out,)`.

    Without VNNI, x86 adds the products of inputs 2k and 2k + 1 in 16 bits. The scale therefore
    bounds each such pair's sum as well as each weight: 255 · 128 cannot saturate. That costs about
    half a bit, and every processor then runs its quickest kernel with the same result.
    """
    pairs = functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(dim=2)
    largest = torch.cat([weight, pairs], dim=1).abs().amax(dim=1)
    scales = largest.clamp(min=torch.finfo(weight.dtype).tiny * _LEVELS) / _LEVELS
    levels = (weight / scales[:, None]).round().to(torch.int8)
    return levels.T.contiguous(), scales, torch.zeros(len(weight), dtype=torch.int8)


def is_quantised(layer: nn.Module) -> bool:
    """Whether a layer runs in int8. ONNX Runtime's integer convolutions are no quicker."""
    return type(layer).forward is nn.Linear.forward


def as_inputs(branch: Branch, *, quantised: bool) -> Branch:
    """A branch as the graph takes it. A quantised layer's factors are transposed."""
    a, b, c = branch
    return Branch(a.T, b.T, c) if quantised else branch


class _OneImage(nn.Module):
    def __init__(self, network: FastNetwork) -> None:
        super().__init__()
        self.network = network
        self._branches: dict[str, Branch] = {}
        for name, weight in network.base.views.items():
            if is_quantised(layer := network.backbone.layer(name)):
                bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias
                constants = *quantise(weight), bias
                vars(layer)["forward"] = partial(_linear, self._branches, name, constants)

    def forward(self, pixels: Tensor, *parts: Tensor) -> Outputs:
        base, others = self.network.base.views, dict[str, Branch]()
        for number, name in enumerate(base):
            is_own = is_quantised(self.network.backbone.layer(name))
            (self._branches if is_own else others)[name] = Branch(*parts[3 * number :][:3])
        return self.network(pixels, base, others)


def _linear(
    branches: dict[str, Branch], name: str, constants: tuple[Tensor, ...], given: Tensor
) -> Tensor:
    (a, b, c), (width, out) = branches[name], map(int, constants[0].shape)
    rows = given.reshape(-1, width)
    result = torch.addmm(QuantisedProduct.apply(rows, *constants), (rows @ a) * c, b)
    return result.reshape(*map(int, given.shape[:-1]), out)


def export_int8(network: FastNetwork) -> bytes:
    """The graph of a float32 network, which is of no other use afterwards."""
    branches = {
        name: as_inputs(
            idle_branch(weight, 1, rank=3), quantised=is_quantised(network.backbone.layer(name))
        )
        for name, weight in network.base.views.items()
    }
    axes: dict[str, dict[int, str]] = {}
    for name in branches:
        a, b = (1, 0) if is_quantised(network.backbone.layer(name)) else (0, 1)
        rank = f"{name}.rank"
        axes |= {f"{name}.a": {a: rank}, f"{name}.b": {b: rank}, f"{name}.c": {1: rank}}
    pixels = torch.zeros(1, network.size, network.size, 3, dtype=torch.uint8)
    inputs = {PIXELS: pixels, **branch_inputs(branches)}
    return trace(_OneImage(network), inputs, list(output_shapes(network)), axes)
