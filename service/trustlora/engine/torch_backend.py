"""Runs a batch under a mix with torch. One thread at a time."""

import torch

from trustlora.decision.arrays import Floats
from trustlora.engine.cache import MergedCache, Weights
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
        self._cache = MergedCache(self._base, cache_bytes, metrics)

    @torch.no_grad()
    def run(self, mix: Mix, pixels: Pixels) -> tuple[Floats, Floats]:
        """Logits and features. Between calls the network is the untouched base."""
        try:
            self._point_at(self._cache.get(mix))
            logits, features = self.network(pixels)
            return logits.cpu().numpy(), features.cpu().contiguous().numpy()
        finally:
            self._point_at(self._base)

    def _point_at(self, weights: Weights) -> None:
        for name, weight in weights.items():
            self._parameters[name].data = weight
