"""Learns the coefficients g of Σ g_k·Δ_k from unlabelled images of each adapter's source.

SourceJS minimises Σ_k JS(expert_k(x), merged(x)) over source k's images, plus λ‖g − 1/K‖². Expert
k is the base with adapter k alone. Entropy minimisation (arXiv 2310.02575) is the baseline that
asks only for sure answers, right or wrong.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor, nn

from trustlora.errors import InvalidInput
from trustlora.images.preprocess import Pixels
from trustlora.lora.adapter import Adapter, Factors
from trustlora.model.network import Network
from trustlora.training.covariate import jensen_shannon
from trustlora.training.loop import cosine_decay, piece_size, rows_at
from trustlora.training.lora import add_branch

Objective = Literal["sourcejs", "entropy"]

IMAGES_A_STEP = 8
"""Of each source."""
_LEARNING_RATE = 0.02
_PULL_TO_UNIFORM = 0.01


@dataclass(frozen=True)
class Expert:
    """One source's adapter, with that source's images and the adapter's logits on them."""

    adapter: Adapter
    pixels: Pixels
    """`(n, size, size, 3)`, at the network's input size."""
    logits: Tensor
    """`(n, classes)`."""


def adapted_layers(adapters: Sequence[Adapter]) -> list[str]:
    return sorted({name for adapter in adapters for name in adapter.factors})


def source_loss(objective: Objective, merged: Tensor, expert: Tensor) -> Tensor:
    """The objective's mean over some images, from the merge's and the expert's logits."""
    if objective == "sourcejs":
        return jensen_shannon(torch.stack([expert, merged]))
    return -(merged.softmax(1) * merged.log_softmax(1)).sum(1).mean()


def learn_coefficients(
    network: Network,
    experts: Sequence[Expert],
    objective: Objective,
    *,
    per_layer: bool,
    steps: int,
    seed: int,
    progress: Progress,
) -> Tensor:
    """Learns g, which is `(1, experts)`, or with `per_layer` `(adapted layers, experts)`."""
    adapters, count = [expert.adapter for expert in experts], len(experts)
    shape = len(adapted_layers(adapters)) if per_layer else 1, count
    g = nn.Parameter(torch.full(shape, 1 / count, device=network.device))
    optimizer = torch.optim.Adam([g])
    together = max(piece_size(network) // IMAGES_A_STEP, 1)
    with mixing(network, adapters, g):
        for step in progress.track(range(steps), description="Learning the coefficients"):
            optimizer.zero_grad()
            for first in range(0, count, together):
                _loss(network, experts[first : first + together], objective, step, seed).backward()
            if objective == "sourcejs":
                (_PULL_TO_UNIFORM * (g - 1 / count).square().sum(1).mean()).backward()
            optimizer.param_groups[0]["lr"] = cosine_decay(_LEARNING_RATE, step, steps)
            optimizer.step()
    if not g.isfinite().all():
        raise InvalidInput("The adapters together overflow the network, so they cannot be merged.")
    return g.detach().cpu()


def _loss(
    network: Network, experts: Sequence[Expert], objective: Objective, step: int, seed: int
) -> Tensor:
    rows = [rows_at(step * IMAGES_A_STEP, IMAGES_A_STEP, len(e.pixels), seed) for e in experts]
    logits = network(np.concatenate([e.pixels[r] for e, r in zip(experts, rows, strict=True)]))[0]
    parts = zip(logits.split(IMAGES_A_STEP), experts, rows, strict=True)
    return torch.stack([source_loss(objective, own, e.logits[r]) for own, e, r in parts]).sum()


@contextmanager
def mixing(network: Network, adapters: Sequence[Adapter], g: Tensor) -> Iterator[None]:
    """The network under Σ g_k·Δ_k, with a gradient for g."""

    def add_scaled(row: int, a: Tensor, b: Tensor, owners: Tensor, *call: Any) -> Tensor:
        return add_branch(a, b * (g[row] @ owners), *call)

    with ExitStack() as hooks:
        for row, name in enumerate(adapted_layers(adapters)):
            pairs = [adapter.factors.get(name) for adapter in adapters]
            ranks = torch.tensor([pair.rank if pair else 0 for pair in pairs])
            joined = Factors.side_by_side(filter(None, pairs))
            a, b = joined.a.to(g.device), joined.b.to(g.device)
            owners = torch.eye(len(adapters)).repeat_interleave(ranks, dim=1).to(g.device)
            hook = partial(add_scaled, row % len(g), a, b, owners)
            hooks.enter_context(network.backbone.layer(name).register_forward_hook(hook))
        yield
