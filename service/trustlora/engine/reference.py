"""The network as it was trained: eager float32. Commands and TRUST use it, and the fast paths
are checked against it. One thread at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from trustlora.decision.arrays import Floats, Integers
from trustlora.decision.trust import TRUST
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.model.network import Network
from trustlora.trust.algorithm import trust_scores
from trustlora.trust.preemption import pausing


class ReferenceRunner:
    def __init__(self, network: Network) -> None:
        self.network = network
        backbone = network.backbone
        self._parameters = {name: backbone.layer(name).weight for name in backbone.layers}
        self._base = {name: parameter.data for name, parameter in self._parameters.items()}
        self._last_merged: dict[str, dict[str, Tensor]] = {}

    @torch.no_grad()
    def run(self, mix: Mix, pixels: Pixels) -> tuple[Floats, ...]:
        """The network's outputs: logits, features, then the head's scores."""
        with self.under(mix) as network:
            return tuple(output.cpu().contiguous().numpy() for output in network(pixels))

    def trust(
        self, mix: Mix, pixels: Pixels, pause: Callable[[], None] = lambda: None
    ) -> tuple[Floats, Integers]:
        """TRUST scores and steps. `pause` is called between layers."""
        backbone = self.network.backbone
        with (
            self.under(mix, pause) as network,
            pausing(map(backbone.layer, backbone.layers), pause),
        ):
            return trust_scores(network, pixels, TRUST)

    @contextmanager
    def under(self, mix: Mix, pause: Callable[[], None] = lambda: None) -> Iterator[Network]:
        """Outside it the network is the untouched base."""
        if mix.id not in self._last_merged:
            self._last_merged = {}
            merged: dict[str, Tensor] = {}
            for name, weight in self._base.items():
                merged |= mix.merge({name: weight})
                pause()
            self._last_merged = {mix.id: merged}
        try:
            self._point_at(self._last_merged[mix.id])
            yield self.network
        finally:
            self._point_at(self._base)

    def _point_at(self, weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            self._parameters[name].data = weight
