"""Adapters side by side, for one pass in which each image has its own coefficients."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trustlora.engine.fast_network import Branch, FastNetwork
from trustlora.engine.packed import PackedTensors
from trustlora.lora.adapter import Adapter, Factors
from trustlora.lora.mix import Mix

_MOST_BANKS = 16
_MOST_BYTES = 128 << 20

Ranks = tuple[int, ...]
"""Each adapter's rank at one layer, with 0 where it leaves that layer alone."""


@dataclass(frozen=True, eq=False)
class AdapterBank:
    """Several adapters' factors on the device, concatenated along the rank at each layer."""

    digests: tuple[str, ...]
    factors: PackedTensors
    ranks: dict[str, Ranks]
    owners: dict[Ranks, Tensor]
    """The adapter that each rank belongs to. Most layers share one pattern."""

    @classmethod
    def of(cls, adapters: Sequence[Adapter], network: FastNetwork) -> "AdapterBank":
        tensors, ranks = {}, {}
        for layer in network.base.views:
            pairs = [adapter.factors.get(layer) for adapter in adapters]
            if present := [pair for pair in pairs if pair]:
                ranks[layer] = tuple(pair.rank if pair else 0 for pair in pairs)
                joined = Factors.side_by_side(present)
                tensors[f"{layer}.a"] = joined.a
                tensors[f"{layer}.b"] = network.scaled(layer, joined.b)
        owners = {
            pattern: torch.repeat_interleave(torch.tensor(pattern)).to(network.device)
            for pattern in set(ranks.values())
        }
        return cls(tuple(a.digest for a in adapters), network.pack(tensors), ranks, owners)

    def coefficients(self, mixes: Sequence[Mix]) -> NDArray[np.float32]:
        """`(n, adapters)`: a row for each image's mix."""
        rows = np.zeros((len(mixes), len(self.digests)), np.float32)
        for row, mix in zip(rows, mixes, strict=True):
            for adapter, c in mix.parts:
                row[self.digests.index(adapter.digest)] = c
        return rows

    def branches(self, coefficients: Tensor) -> dict[str, Branch]:
        views, cast = self.factors.views, coefficients.to(self.factors.flat.dtype)
        by_rank = {pattern: cast[:, owners] for pattern, owners in self.owners.items()}
        return {
            layer: Branch(views[f"{layer}.a"], views[f"{layer}.b"], by_rank[pattern])
            for layer, pattern in self.ranks.items()
        }

    def copy(self, network: FastNetwork) -> "AdapterBank":
        return replace(self, factors=network.pack(self.factors.views))


def adapters_in(mixes: Iterable[Mix]) -> dict[str, Adapter]:
    return {adapter.digest: adapter for mix in mixes for adapter, _ in mix.parts}


def _shape(adapter: Adapter) -> list[tuple[str, int]]:
    return sorted((layer, pair.rank) for layer, pair in adapter.factors.items())


class AdapterBankCache:
    """The most recently used banks. They are keyed by content, so a hot swap meets no stale one."""

    def __init__(self, network: FastNetwork) -> None:
        self._network = network
        self._banks: OrderedDict[tuple[str, ...], AdapterBank] = OrderedDict()
        self._lock = threading.Lock()

    def covering(self, mixes: Iterable[Mix]) -> AdapterBank:
        """A bank of all the adapters in these mixes."""
        adapters = adapters_in(mixes)
        key = tuple(sorted(adapters))
        with self._lock:
            if key not in self._banks:
                # By shape, so that a hot swap to the same ranks reuses the bank's CUDA graphs.
                ordered = sorted((adapters[digest] for digest in key), key=_shape)
                self._banks[key] = AdapterBank.of(ordered, self._network)
                while len(self._banks) > 1 and self._is_overfull():
                    self._banks.popitem(last=False)
            self._banks.move_to_end(key)
            return self._banks[key]

    def _is_overfull(self) -> bool:
        size = sum(bank.factors.flat.nbytes for bank in self._banks.values())
        return len(self._banks) > _MOST_BANKS or size > _MOST_BYTES
