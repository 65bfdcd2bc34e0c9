"""A weighted sum of adapters on a base: W = W_base + Σ c_k·Δ_k."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trustlora.lora.adapter import Adapter, weighted_factors

COVARIATE = "covariate"
SEMANTIC = "semantic"


def coefficients(
    alpha: float, weights: Mapping[str, float] | None = None, negate: Collection[str] = ()
) -> dict[str, float]:
    """Each adapter's c, in steps of 0.01 so that nearly equal requests share merged weights."""
    alpha = round(alpha, 2)
    chosen = {COVARIATE: 1 - alpha, SEMANTIC: alpha, **(weights or {})}
    # Adding 0.0 turns -0.0 into 0.0.
    return {name: round(-c if name in negate else c, 2) + 0.0 for name, c in chosen.items()}


@dataclass(frozen=True)
class Mix:
    """Adapters with their coefficients, which together say what weights a request runs on."""

    id: str
    """A hash of the content alone, so a name given new weights is never served from a cache."""
    parts: tuple[tuple[Adapter, float], ...]

    @classmethod
    def of(
        cls, base_digest: str, adapters: Mapping[str, Adapter], chosen: Mapping[str, float]
    ) -> "Mix":
        hundredths: Counter[str] = Counter()
        for name, c in chosen.items():
            hundredths[adapters[name].digest] += round(100 * c)
        pairs = sorted((digest, c) for digest, c in hundredths.items() if c)
        content = base_digest + "".join(f" {digest}:{c}" for digest, c in pairs)
        by_digest = {adapters[name].digest: adapters[name] for name in chosen}
        parts = tuple((by_digest[digest], c / 100) for digest, c in pairs)
        return cls(hashlib.sha256(content.encode()).hexdigest()[:12], parts)

    def with_task_delta(self, delta: Adapter) -> "Mix":
        """The same weights, as a mix on the bare backbone. Its id no longer depends on a head."""
        parts = [*self.parts, (delta, 1.0)] if delta.factors else self.parts
        adapters = {str(number): adapter for number, (adapter, _) in enumerate(parts)}
        return Mix.of("", adapters, {str(number): c for number, (_, c) in enumerate(parts)})

    def merge(self, base: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """New float32 weights for the layers that it changes. `base` is never written to."""
        merged = {}
        for layer, weight in base.items():
            if pair := weighted_factors(layer, self.parts):
                a, b = pair.a.flatten(1).to(weight.device), pair.b.to(weight.device)
                merged[layer] = torch.addmm(weight.flatten(1), b, a).view_as(weight)
        return merged
