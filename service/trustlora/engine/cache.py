"""The cache of merged weights, which all loaded models share."""

import logging
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator

from trustlora.engine.backends.onnx_constant import ConstantGraph, ConstantWeights
from trustlora.engine.fast_network import FastNetwork
from trustlora.engine.packed import PackedTensors
from trustlora.lora.mix import Mix
from trustlora.monitoring.metrics import Metrics

# With more busy mixes than room, evicting one for another would only repeat the merging.
_KEPT_FOR_SECONDS = 30
_SLICE_SECONDS = 0.002
_MOST_WANTED = 8
# Constant weights repay their session in a few images, so this leaves out only mixes being tried.
_BUSY_FROM_IMAGES = 64
_COPIES_WHILE_OPENING = 3

Merged = PackedTensors | ConstantWeights
"""A mix's merged weights. Both kinds are as large as the network's base."""

_Key = tuple[FastNetwork, str]
"""A network and a mix's id."""

_log = logging.getLogger(__name__)


def least_bytes_for_constants(network: FastNetwork) -> int:
    """The smallest cache in which a mix of this network can get constant weights."""
    return (1 + _COPIES_WHILE_OPENING) * network.base.flat.nbytes


class WeightCache:
    """Merged weights by network and mix, within one budget of bytes.

    The least recently used leave first. A mix is merged at once, or a slice at a time between
    batches. A busy mix's weights may be replaced by constant ones, also between batches.
    """

    def __init__(self, limit_bytes: int, metrics: Metrics) -> None:
        self._limit_bytes = limit_bytes
        self._metrics = metrics
        self._entries: OrderedDict[_Key, tuple[Merged, float]] = OrderedDict()
        """Each with the time of its last use."""
        self._bytes = 0
        self._wanted: dict[_Key, Mix] = {}
        self._unfinished: tuple[_Key, PackedTensors, Iterator[None]] | None = None
        self._images: Counter[_Key] = Counter()
        self._busy: dict[_Key, tuple[Mix, ConstantGraph]] = {}
        self._lock = threading.Lock()
        self._merging = threading.Lock()
        metrics.cache_mixes.set_function(lambda: len(self._entries))
        metrics.cache_bytes.set_function(lambda: self._bytes)

    def get(self, network: FastNetwork, mix: Mix) -> Merged | None:
        with self._lock:
            if not (entry := self._entries.pop((network, mix.id), None)):
                return None if mix.parts else network.base
            self._entries[network, mix.id] = entry[0], time.monotonic()
            return entry[0]

    def is_constant(self, network: FastNetwork, mix: Mix) -> bool:
        """Whether a mix has constant weights. Asking does not count as a use."""
        entry = self._entries.get((network, mix.id))
        return entry is not None and isinstance(entry[0], ConstantWeights)

    def merge_now(self, network: FastNetwork, mix: Mix) -> Merged:
        """Merges a mix and caches it, even if it is over the budget by itself."""
        with self._merging:
            if merged := self.get(network, mix):
                return merged
            self._unfinished = None
            self._make_room(network.base.flat.nbytes, spare_for=0)
            merged = network.blank(network.base.views)
            for _ in network.merge_into(merged, mix):
                pass
            self._add((network, mix.id), merged)
            return merged

    def merge_later(self, network: FastNetwork, mix: Mix) -> None:
        with self._lock:
            if network.base.flat.nbytes <= self._limit_bytes and len(self._wanted) < _MOST_WANTED:
                self._wanted[network, mix.id] = mix

    def merge_a_slice(self) -> bool:
        """Merges for so short a time that no request notices. False if there was nothing to do."""
        if not (self._wanted or self._unfinished) or not self._merging.acquire(blocking=False):
            return False
        try:
            if not (work := self._unfinished or self._begin()):
                return bool(self._wanted)
            (key, merged, steps), self._unfinished = work, None
            deadline = time.perf_counter() + _SLICE_SECONDS
            if any(time.perf_counter() > deadline for _ in steps):
                self._unfinished = work
            else:
                self._add(key, merged)
            return True
        except Exception:  # Out of memory, most likely. The mix goes on running unmerged.
            _log.exception("A mix could not be merged.")
            return False
        finally:
            self._merging.release()

    def count_images(
        self, network: FastNetwork, mix: Mix, images: int, graph: ConstantGraph
    ) -> None:
        """Counts images that ran merged, towards their mix's getting constant weights."""
        key = network, mix.id
        with self._lock:
            self._images[key] += images
            if self._images[key] >= _BUSY_FROM_IMAGES:
                del self._images[key]
                self._busy[key] = mix, graph

    def make_one_constant(self) -> bool:
        """Gives a busy mix constant weights, if there is room. False if no mix was waiting."""
        if not self._busy or not self._merging.acquire(blocking=False):
            return False
        try:
            with self._lock:
                if not self._busy:
                    return False
                key, (mix, graph) = self._busy.popitem()
            weights = self.get(key[0], mix)
            room = (_COPIES_WHILE_OPENING + bool(self._unfinished)) * key[0].base.flat.nbytes
            if isinstance(weights, PackedTensors) and self._make_room(room, _KEPT_FOR_SECONDS):
                self._add(key, graph.filled(weights))
        except Exception:  # Out of memory, most likely. The mix keeps the weights that it has.
            _log.exception("A mix's weights could not be made constant.")
        finally:
            self._merging.release()
        return True

    def clear(self, but: Collection[FastNetwork] = ()) -> None:
        """Drops the weights of every network but these."""
        with self._merging, self._lock:
            for key in [key for key in self._entries if key[0] not in but]:
                self._evict(key)
            self._wanted = {key: mix for key, mix in self._wanted.items() if key[0] in but}
            self._images = Counter({key: n for key, n in self._images.items() if key[0] in but})
            self._busy = {key: own for key, own in self._busy.items() if key[0] in but}
            if self._unfinished and self._unfinished[0][0] not in but:
                self._unfinished = None

    def _begin(self) -> tuple[_Key, PackedTensors, Iterator[None]] | None:
        with self._lock:
            if not (key := next(iter(self._wanted), None)):
                return None
            network, mix = key[0], self._wanted.pop(key)
        if key in self._entries or not self._make_room(network.base.flat.nbytes, _KEPT_FOR_SECONDS):
            return None
        merged = network.blank(network.base.views)
        return key, merged, network.merge_into(merged, mix)

    def _make_room(self, size: int, spare_for: float) -> bool:
        """Evicts before merging, which keeps the peak within the budget too."""
        with self._lock:
            while self._entries and self._bytes + size > self._limit_bytes:
                oldest, (_, used_at) = next(iter(self._entries.items()))
                if time.monotonic() - used_at < spare_for:
                    return False
                self._evict(oldest)
            return True

    def _evict(self, key: _Key) -> None:
        del self._entries[key], self._images[key]
        self._bytes -= key[0].base.flat.nbytes
        self._metrics.cache_evictions.inc()

    def _add(self, key: _Key, merged: Merged) -> None:
        with self._lock:
            if not self._entries.pop(key, None):
                self._bytes += key[0].base.flat.nbytes
            self._entries[key] = merged, time.monotonic()
