"""The reference: the network as it was trained, in eager float32."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor

from trustlora.decision.arrays import Floats
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.model.heads import Head
from trustlora.model.network import Network


class ReferenceRunner:
    """Runs a network under any mix, for one thread at a time.

    Commands and TRUST use it, and the fast paths are checked against it.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        backbone = network.backbone
        self._parameters = {name: backbone.layer(name).weight for name in backbone.layers}
        self._base = {name: parameter.data for name, parameter in self._parameters.items()}
        self._last_merged: dict[str, dict[str, Tensor]] = {}

    def with_head(self, head: Head) -> Self:
        """A runner for the same thread, which shares this one's backbone and its merged weights."""
        other, network = copy.copy(self), self.network
        other.network = Network(network.backbone, head, network.preprocessing).to(network.device)
        return other

    @torch.no_grad()
    def run(self, mix: Mix, pixels: Pixels) -> tuple[Floats, ...]:
        """The network's outputs for pixels shaped (n, size, size, 3), logits and features first."""
        with self.under(mix) as network:
            return tuple(output.cpu().contiguous().numpy() for output in network(pixels))

    @contextmanager
    def under(self, mix: Mix, pause: Callable[[], None] = lambda: None) -> Iterator[Network]:
        """The network with a mix's weights. `pause` is called after each layer is merged."""
        if mix.id not in self._last_merged:
            self._last_merged.clear()
            merged: dict[str, Tensor] = {}
            for name, weight in self._base.items():
                merged |= mix.merge({name: weight})
                pause()
            self._last_merged[mix.id] = merged
        try:
            self._point_at(self._last_merged[mix.id])
            yield self.network
        finally:
            self._point_at(self._base)

    def _point_at(self, weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            self._parameters[name].data = weight
