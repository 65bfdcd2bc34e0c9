"""TRUST (arXiv 2506.06048): how little an image's features must move to make its label sure.

With y the predicted class, Adam minimises CE(f(x + d) / T, y) + λ‖d‖₁ over d. The score is the
cosine between the features of x and of x + d. Higher is meant to be more reliable.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from trustlora.decision.arrays import Floats, Integers
from trustlora.decision.trust import Stopping, TrustSettings
from trustlora.images.preprocess import Pixels
from trustlora.model.network import Network


@dataclass(frozen=True)
class Step:
    """The state of the k images that are still moving after `number` steps, each array (k,)."""

    number: int
    rows: Integers
    cosines: Floats
    objectives: Floats


def descend(network: Network, pixels: Pixels, settings: TrustSettings) -> Iterator[Step]:
    """Yields each step. An image that has settled leaves the batch, and costs nothing more."""
    images = network.normalise(pixels)
    change = torch.zeros_like(images, requires_grad=True)
    optimiser = torch.optim.Adam([change], settings.learning_rate)
    rows: Integers = np.arange(len(images))
    stopping = Stopping(len(images), settings)
    for number in range(settings.most_steps + 1):
        with torch.set_grad_enabled(number < settings.most_steps):
            own = change[rows]
            features = network.backbone(images[rows] + own)
            # Float32 rounds both a sure image's loss and a cosine near 1 to nothing.
            logits, features = network.head(features).double(), features.detach().double()
            if number == 0:
                labels, start = logits.argmax(dim=1), features
            objectives = functional.cross_entropy(
                logits / settings.temperature, labels[rows], reduction="none"
            ) + settings.penalty * own.abs().flatten(1).sum(dim=1)
            # A sum, since a mean would make each image's step depend on the size of its batch.
            total = objectives.sum()
        cosines = functional.cosine_similarity(features, start[rows]).clamp(-1, 1)
        step = Step(number, rows, cosines.cpu().numpy(), objectives.detach().cpu().numpy())
        yield step
        rows = stopping.still_moving(rows, step.objectives)
        if number == settings.most_steps or not len(rows):
            return
        (change.grad,) = torch.autograd.grad(total, change)
        optimiser.step()


def trust_scores(
    network: Network, pixels: Pixels, settings: TrustSettings
) -> tuple[Floats, Integers]:
    """Each image's score (n,), and the steps (n,) that it took."""
    scores, steps = np.ones(len(pixels)), np.zeros(len(pixels), np.int64)
    for step in descend(network, pixels, settings):
        scores[step.rows], steps[step.rows] = step.cosines, step.number
    return scores, steps
