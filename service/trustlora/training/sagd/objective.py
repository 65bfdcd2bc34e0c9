"""SaGD (arXiv 2508.17174): a slightly perturbed image of a known class must still count as known.

loss = CE + the sphere's loss + the ball's, on each image and its Jitter example, with
sharpness-aware steps. The score is then the distance to the training images' features.
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn import functional

from trustlora.datasets.views import Examples
from trustlora.evaluation.perturbations import LabelPerturbation, ViewNetwork, against_labels
from trustlora.lora.adapter import Adapter
from trustlora.model.network import Network, tensor_cores
from trustlora.training.loop import Batch, Stage, train
from trustlora.training.lora import TrainableLora
from trustlora.training.sagd.geometry import hyperbolic_loss, moved_prototypes, sphere_loss
from trustlora.training.sagd.sharpness import uphill
from trustlora.training.task import start_head

PERTURBATION_STEPS = 10
PASSES_AN_IMAGE = PERTURBATION_STEPS + 2 * 2
# At full strength from the start, the features collapse before they can adapt.
_WARM_UP_SHARE = 0.3
# The contrastive loss needs a whole batch at once, with several classes in it.
_FEWEST_IMAGES_A_STEP = 8


@dataclass(frozen=True)
class Recipe:
    """SaGD's hyperparameters. Its perturbation, geometry and sharpness can each be turned off."""

    epsilon: int
    epochs: float
    perturbation: LabelPerturbation | None = "jitter"
    geometry: bool = True
    sharpness_radius: float = 0.05
    rank: int = 16
    learning_rate: float = 2e-3


class Objective(nn.Module):
    """SaGD's loss, with all that it trains: the LoRA factors, the head and the class prototypes."""

    prototypes: Tensor

    def __init__(self, network: Network, recipe: Recipe, images: int, seed: int) -> None:
        super().__init__()
        self.lora = TrainableLora(network.backbone, recipe.rank, train_a=True, seed=seed)
        self.head = network.head
        self.register_buffer("prototypes", torch.zeros_like(network.head.weight))
        self._attached = partial(self.lora.attached, network.backbone)
        self._frozen = partial(self.lora.frozen, network.backbone)
        self._run, self._recipe = ViewNetwork(network), recipe
        self._warm_up = _WARM_UP_SHARE * recipe.epochs * images
        self.to(network.device)

    def backward(self, batch: Batch) -> float:
        views = torch.tensor(np.stack(batch.views), device=batch.labels.device).float()
        labels = batch.labels
        if kind := self._recipe.perturbation:
            views = torch.cat([views, self._perturbed(kind, views, batch)])
            labels = labels.repeat(2)
        loss, prototypes = self._backward(views, labels)
        if radius := self._recipe.sharpness_radius:
            with uphill(list(self.parameters()), radius):
                self._backward(views, labels)
        self.prototypes = prototypes.detach()
        return loss.item()

    def _backward(self, views: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        with self._attached():
            logits, features, *_ = self._run(views)
            loss, prototypes = functional.cross_entropy(logits, labels), self.prototypes
            if self._recipe.geometry:
                points = functional.normalize(features)
                prototypes = moved_prototypes(prototypes, points, labels)
                loss += sphere_loss(prototypes, points, labels) + hyperbolic_loss(features, labels)
            loss.backward()
        return loss, prototypes

    def _perturbed(self, kind: LabelPerturbation, views: Tensor, batch: Batch) -> Tensor:
        epsilon = math.ceil(self._recipe.epsilon * min((batch.position + 1) / self._warm_up, 1))
        generator = torch.Generator().manual_seed(int(batch.random.integers(2**31)))
        # Only the gradients' signs are used, so half precision does.
        is_quick = views.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        with self._frozen(), torch.autocast(views.device.type, torch.bfloat16, enabled=is_quick):
            return against_labels(
                kind, self._run, views, batch.labels, epsilon, PERTURBATION_STEPS, generator
            )


def train_sagd(
    network: Network,
    examples: Examples,
    recipe: Recipe,
    seed: int,
    checkpoint: Path,
    progress: Progress,
) -> Adapter:
    """Turns the network into the base, and returns the task delta that it absorbed."""
    if not checkpoint.exists():
        start_head(network, examples, seed, progress)
    objective = Objective(network, recipe, len(examples), seed)
    network.head.requires_grad_(True)
    size = max(network.images_at_once(64), _FEWEST_IMAGES_A_STEP)
    stage = Stage(
        "SaGD", objective, objective.backward, recipe.learning_rate, recipe.epochs, seed, size
    )
    with tensor_cores():
        train(stage, examples, checkpoint, progress)
    network.head.requires_grad_(False)
    network.absorb(delta := objective.lora.adapter())
    return delta
