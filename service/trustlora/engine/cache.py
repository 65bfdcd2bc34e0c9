"""Merged weights, cached per mix."""

from collections import OrderedDict

from torch import Tensor

from trustlora.lora.mix import Mix
from trustlora.monitoring.metrics import Metrics

Weights = dict[str, Tensor]


class MergedCache:
    """Least recently used out first. The mix in use always stays, even alone over the limit."""

    def __init__(self, base: Weights, limit_bytes: int, metrics: Metrics) -> None:
        self._base = base
        self._limit_bytes = limit_bytes
        self._metrics = metrics
        self._entries: OrderedDict[str, Weights] = OrderedDict()
        self._bytes = 0

    def get(self, mix: Mix) -> Weights:
        if mix.id in self._entries:
            self._metrics.cache_hits.inc()
            self._entries.move_to_end(mix.id)
            return self._entries[mix.id]
        self._metrics.cache_misses.inc()
        changed = {layer for adapter, _ in mix.parts for layer in adapter.factors}
        needed = sum(self._base[layer].nbytes for layer in changed)
        # Evicting before merging keeps the peak within the limit too.
        while self._entries and self._bytes + needed > self._limit_bytes:
            self._bytes -= sum(w.nbytes for w in self._entries.popitem(last=False)[1].values())
            self._metrics.cache_evictions.inc()
        self._entries[mix.id] = mix.merge(self._base)
        self._bytes += needed
        self._metrics.cache_bytes.set(self._bytes)
        self._metrics.cache_mixes.set(len(self._entries))
        return self._entries[mix.id]
