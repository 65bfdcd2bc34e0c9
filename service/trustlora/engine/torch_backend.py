"""Runs a batch under a mix with torch. One thread at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from trustlora.decision.arrays import Floats, Integers
from trustlora.decision.trust import TRUST
from trustlora.engine.cache import MergedCache, Weights
from trustlora.engine.pauses import pausing
from trustlora.engine.trust import trust_scores
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.model.network import Network
from trustlora.monitoring.metrics import Metrics


class TorchBackend:
    name = "torch"
    precision = "float32"

    def __init__(self, network: Network, cache_bytes: int, metrics: Metrics) -> None:
        self.network = network
        backbone = network.backbone
        self._parameters = {name: backbone.layer(name).weight for name in backbone.layers}
        self._base = {name: parameter.data for name, parameter in self._parameters.items()}
        self._in_use = self._base
        self._cache = MergedCache(self._base, cache_bytes, metrics)

    @torch.no_grad()
    def run(self, mix: Mix, pixels: Pixels) -> tuple[Floats, Floats]:
        """Logits and features."""
        with self.under(mix) as network:
            logits, features = network(pixels)
            return logits.cpu().numpy(), features.cpu().contiguous().numpy()

    def trust(
        self, mix: Mix, pixels: Pixels, pause: Callable[[], None] = lambda: None
    ) -> tuple[Floats, Integers]:
        """TRUST scores and steps. `pause` is called between layers, and may call `run`."""
        backbone = self.network.backbone
        with self.under(mix) as network, pausing(map(backbone.layer, backbone.layers), pause):
            return trust_scores(network, pixels, TRUST)

    @contextmanager
    def under(self, mix: Mix) -> Iterator[Network]:
        """Outside it the network is the untouched base. It nests, so a batch can cut in."""
        outer = self._in_use
        try:
            self._point_at(self._base | self._cache.get(mix))
            yield self.network
        finally:
            self._point_at(outer)

    def _point_at(self, weights: Weights) -> None:
        self._in_use = weights
        for name, weight in weights.items():
            self._parameters[name].data = weight
