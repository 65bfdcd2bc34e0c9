"""The network as ONNX graphs whose changing weights are required inputs.

So no change of α and no hot swap builds a new session. ONNX Runtime's own `LoraAdapter` and
overridable initializers both fall back on the base weights without a word, and are not used.
"""

import io
import warnings

import torch
from torch import Tensor, nn

from trustlora.engine.fast_network import Branch, FastNetwork, Outputs

PIXELS = "pixels"


class _Merged(nn.Module):
    def __init__(self, network: FastNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor, *weights: Tensor) -> Outputs:
        return self.network(pixels, dict(zip(self.network.base.views, weights, strict=True)), {})


class _PerRow(_Merged):
    def forward(self, pixels: Tensor, *parts: Tensor) -> Outputs:
        base = self.network.base.views
        branches = {name: Branch(*parts[3 * i : 3 * i + 3]) for i, name in enumerate(base)}
        return self.network(pixels, base, branches)


def idle_branch(weight: Tensor, images: int, rank: int = 1) -> Branch:
    """A branch of zeros, for a layer that no adapter in the pass changes."""
    shapes = (rank, *weight.shape[1:]), (len(weight), rank), (images, rank)
    return Branch(*map(weight.new_zeros, shapes))


def branch_inputs(branches: dict[str, Branch]) -> dict[str, Tensor]:
    return {f"{name}.{part}": t for name, b in branches.items() for part, t in b._asdict().items()}


def output_shapes(network: FastNetwork) -> dict[str, tuple[int, ...]]:
    """The shape of one image's row in each output, by the output's name in the graph."""
    return dict(zip(("features", "patches"), map(tuple, network.row_shapes), strict=False))


def export_merged(network: FastNetwork) -> bytes:
    return _export(_Merged(network), network.base.views, {})


def export_per_row(network: FastNetwork) -> bytes:
    branches = {name: idle_branch(weight, 2, rank=3) for name, weight in network.base.views.items()}
    axes: dict[str, dict[int, str]] = {}
    for name in branches:
        rank = f"{name}.rank"
        axes |= {f"{name}.a": {0: rank}, f"{name}.b": {1: rank}, f"{name}.c": {0: "n", 1: rank}}
    return _export(_PerRow(network), branch_inputs(branches), axes)


def _export(module: _Merged, inputs: dict[str, Tensor], axes: dict[str, dict[int, str]]) -> bytes:
    size, outputs = module.network.size, list(output_shapes(module.network))
    pixels = torch.zeros(2, size, size, 3, dtype=torch.uint8, device=module.network.device)
    axes = axes | {name: {0: "n"} for name in (PIXELS, *outputs)}
    return trace(module, {PIXELS: pixels, **inputs}, outputs, axes)


def trace(
    module: nn.Module,
    inputs: dict[str, Tensor],
    outputs: list[str],
    axes: dict[str, dict[int, str]],
) -> bytes:
    """A module as an ONNX graph. `axes` names the dimensions that may change."""
    file = io.BytesIO()
    # The tracing exporter takes two seconds, where the newer one would slow every start far more.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            dynamo=False,
        )
    return file.getvalue()
