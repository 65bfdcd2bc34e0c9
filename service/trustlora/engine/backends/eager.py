"""The `Runner` interface, and its implementation in eager torch."""

from typing import Protocol

from torch import Tensor

from trustlora.engine.banks import AdapterBank
from trustlora.engine.cpu import kernels_for
from trustlora.engine.fast_network import FastNetwork, Outputs
from trustlora.engine.packed import PackedTensors


class Runner(Protocol):
    """Runs one forward pass. Pixels are 8-bit, `(n, size, size, 3)`, on the device.

    `merged` runs every image on one mix's merged weights. `per_row` runs the base with a bank of
    adapters, and `(n, adapters)` coefficients.
    """

    network: FastNetwork

    def merged(self, pixels: Tensor, weights: PackedTensors) -> Outputs: ...

    def per_row(self, pixels: Tensor, bank: AdapterBank, coefficients: Tensor) -> Outputs: ...

    def for_another_thread(self) -> "Runner": ...


def warmed_sizes(most: int) -> list[int]:
    """The batch sizes to pad up to, since a GPU tunes or records each new shape."""
    sizes = (1, 2, 4, 8, 12, 16, 24, 32, *range(48, 128, 16), *range(128, most, 64))
    return [size for size in sizes if size < most] + [most]


class EagerRunner:
    """A `Runner` that calls the torch module directly."""

    def __init__(self, network: FastNetwork) -> None:
        self.network = network

    def merged(self, pixels: Tensor, weights: PackedTensors) -> Outputs:
        with kernels_for(self.network.device):
            return self.network(pixels, weights.views, {})

    def per_row(self, pixels: Tensor, bank: AdapterBank, coefficients: Tensor) -> Outputs:
        with kernels_for(self.network.device):
            return self.network(pixels, self.network.base.views, bank.branches(coefficients))

    def for_another_thread(self) -> "EagerRunner":
        return EagerRunner(self.network.twin())
