"""Merged weights, cached per mix."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator

from trustlora.engine.fast_network import FastNetwork
from trustlora.engine.packed import PackedTensors
from trustlora.lora.mix import Mix
from trustlora.monitoring.metrics import Metrics

# With more busy mixes than room, evicting one for another would only repeat the merging.
_KEPT_FOR_SECONDS = 30
_SLICE_SECONDS = 0.002
_MOST_WANTED = 8


class WeightCache:
    """Least recently used out first. A mix is merged at once, or a slice at a time."""

    def __init__(self, network: FastNetwork, limit_bytes: int, metrics: Metrics) -> None:
        self._network = network
        self._metrics = metrics
        self._room = limit_bytes // network.base.flat.nbytes
        self._entries: OrderedDict[str, tuple[PackedTensors, float]] = OrderedDict()
        self._wanted: dict[str, Mix] = {}
        self._unfinished: tuple[Mix, PackedTensors, Iterator[None]] | None = None
        self._lock = threading.Lock()
        self._merging = threading.Lock()

    def get(self, mix: Mix) -> PackedTensors | None:
        if not mix.parts:
            return self._network.base
        with self._lock:
            if not (entry := self._entries.pop(mix.id, None)):
                return None
            self._entries[mix.id] = entry[0], time.monotonic()
            return entry[0]

    def merge_now(self, mix: Mix) -> PackedTensors:
        """It stays, even alone over the limit."""
        with self._merging:
            if merged := self.get(mix):
                return merged
            self._unfinished = None
            self._make_room(spare_for=0)
            merged = self._network.blank(self._network.base.views)
            for _ in self._network.merge_into(merged, mix):
                pass
            self._add(mix, merged)
            return merged

    def clear(self) -> None:
        with self._merging, self._lock:
            self._metrics.cache_evictions.inc(len(self._entries))
            self._entries.clear()
            self._wanted.clear()
            self._unfinished = None
            self._metrics.cache_mixes.set(0)
            self._metrics.cache_bytes.set(0)

    def want(self, mix: Mix) -> None:
        with self._lock:
            if self._room and len(self._wanted) < _MOST_WANTED:
                self._wanted[mix.id] = mix

    def merge_a_slice(self) -> bool:
        """Short enough that no request notices. False if there was nothing to do."""
        if not (self._wanted or self._unfinished) or not self._merging.acquire(blocking=False):
            return False
        try:
            if not (work := self._unfinished or self._begin()):
                return bool(self._wanted)
            (mix, merged, steps), self._unfinished = work, None
            deadline = time.perf_counter() + _SLICE_SECONDS
            if any(time.perf_counter() > deadline for _ in steps):
                self._unfinished = work
            else:
                self._add(mix, merged)
            return True
        finally:
            self._merging.release()

    def _begin(self) -> tuple[Mix, PackedTensors, Iterator[None]] | None:
        with self._lock:
            mix = self._wanted.pop(next(iter(self._wanted), ""), None)
        if not mix or mix.id in self._entries or not self._make_room(_KEPT_FOR_SECONDS):
            return None
        merged = self._network.blank(self._network.base.views)
        return mix, merged, self._network.merge_into(merged, mix)

    def _make_room(self, spare_for: float) -> bool:
        """Evicting before merging keeps the peak within the limit too."""
        with self._lock:
            while self._entries and len(self._entries) >= self._room:
                oldest, (_, used_at) = next(iter(self._entries.items()))
                if time.monotonic() - used_at < spare_for:
                    return False
                del self._entries[oldest]
                self._metrics.cache_evictions.inc()
            return True

    def _add(self, mix: Mix, merged: PackedTensors) -> None:
        with self._lock:
            self._entries[mix.id] = merged, time.monotonic()
            self._metrics.cache_mixes.set(len(self._entries))
            self._metrics.cache_bytes.set(len(self._entries) * merged.flat.nbytes)
