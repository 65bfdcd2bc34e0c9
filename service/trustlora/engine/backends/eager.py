"""What runs one pass: the interface, and eager torch."""

from typing import Protocol

from torch import Tensor

from trustlora.engine.banks import AdapterBank
from trustlora.engine.cpu import kernels_for
from trustlora.engine.fast_network import FastNetwork, Outputs
from trustlora.engine.packed import PackedTensors


class Runner(Protocol):
    """Pixels are 8-bit, channels last, on the device."""

    network: FastNetwork

    def merged(self, pixels: Tensor, weights: PackedTensors) -> Outputs: ...

    def per_row(self, pixels: Tensor, bank: AdapterBank, coefficients: Tensor) -> Outputs: ...

    def for_another_thread(self) -> "Runner": ...


def warmed_sizes(most: int) -> list[int]:
    """A GPU tunes or records each new shape, so batches are padded up to one of these."""
    sizes = (1, 2, 4, 8, 12, 16, 24, 32, *range(48, 128, 16), *range(128, most, 64))
    return [size for size in sizes if size < most] + [most]


class EagerRunner:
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
