"""Several adapters as one, exactly."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trustlora.lora.adapter import Adapter, Factors, trained_on, weighted_factors
from trustlora.training.merging.sourcejs import adapted_layers

_TIES_DENSITY = 0.2


def weighted_sum(adapters: Sequence[Adapter], g: Tensor) -> Adapter:
    """Σ g_k·Δ_k as one adapter. `g` is `(1, adapters)`, or has a row for each layer."""
    factors = {}
    for row, name in enumerate(adapted_layers(adapters)):
        if pair := weighted_factors(name, zip(adapters, g[row % len(g)], strict=True)):
            factors[name] = pair
    return Adapter(factors, trained_on(adapters))


def ties(adapters: Sequence[Adapter]) -> Adapter:
    """TIES (arXiv 2306.01708), layer by layer: keep each delta's largest fifth, elect each weight's
    sign by their sum, and average those that agree. The result has full rank."""
    factors = {}
    for name in adapted_layers(adapters):
        deltas = [a.factors[name].delta() for a in adapters if name in a.factors]
        flat = torch.stack(deltas).flatten(1)
        largest = flat.abs().topk(max(int(_TIES_DENSITY * flat.shape[1]), 1)).indices
        trimmed = torch.zeros_like(flat).scatter(1, largest, flat.gather(1, largest))
        agrees = trimmed.sign() == torch.where(trimmed.sum(0) >= 0, 1, -1)
        merged = (trimmed * agrees).sum(0) / agrees.sum(0).clamp_min(1)
        factors[name] = _as_factors(merged.view_as(deltas[0]))
    return Adapter(factors, trained_on(adapters))


def _as_factors(delta: Tensor) -> Factors:
    outputs, inputs = len(delta), math.prod(delta.shape[1:])
    if outputs <= inputs:
        return Factors(delta, torch.eye(outputs))
    return Factors(torch.eye(inputs).view(inputs, *delta.shape[1:]), delta.flatten(1))
