"""TrustLoRA's three stages: the task delta and head, then each adapter on that frozen base."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from rich.progress import Progress
from torch import nn

from trustlora.datasets.views import Examples
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import COVARIATE, SEMANTIC
from trustlora.model.network import Network
from trustlora.training.covariate import covariate_loss, damage_loss
from trustlora.training.loop import Loss, Stage, backward_in_pieces, train
from trustlora.training.lora import TrainableLora
from trustlora.training.options import Recipe
from trustlora.training.semantic import semantic_loss
from trustlora.training.task import features_of, start_head, task_loss

TASK_RANK = 8
TASK_LEARNING_RATE = 6e-4
ADAPTER_RANK = 4
ADAPTER_LEARNING_RATE = 7e-4
COVARIATE_VIEWS = 3
DAMAGE_RANK = 8
_DAMAGE_LEARNING_RATE = 1.5e-3


@dataclass(frozen=True)
class Trainer:
    """Runs TrustLoRA's stages on one network and one set of examples."""

    network: Network
    examples: Examples
    seed: int
    work: Path
    """Where each stage keeps its checkpoint."""
    progress: Progress

    def base(self, epochs: float, *, has_head: bool = False) -> Adapter:
        """Turns the network into the base, and returns the task delta that it absorbed."""
        network = self.network
        if not (has_head or (self.work / "task.safetensors").exists()):
            start_head(network, self.examples, self.seed, self.progress)
        lora = TrainableLora(network.backbone, TASK_RANK, train_a=True, seed=self.seed)
        trained = nn.ModuleDict({"lora": lora, "head": network.head.requires_grad_(True)})
        backward = self._backward(lora, partial(task_loss, network))
        self._train(Stage("task", trained, backward, TASK_LEARNING_RATE, epochs, self.seed))
        network.head.requires_grad_(False)
        delta = lora.adapter()
        network.absorb(delta)
        return delta

    def adapters(
        self, outliers: Examples, epochs: float, recipe: Recipe = "default"
    ) -> dict[str, Adapter]:
        """Trains the covariate and the semantic adapter, and returns them by name."""
        semantic = partial(semantic_loss, self.network, outliers, self.seed + 3)
        return {
            COVARIATE: self.covariate(1, epochs, recipe),
            SEMANTIC: self.adapter(SEMANTIC, 2, semantic, epochs),
        }

    def covariate(
        self, number: int, epochs: float, recipe: Recipe, rank: int | None = None
    ) -> Adapter:
        """Trains a covariate adapter. In an epoch, either recipe sees three views of each image."""
        if recipe == "paper":
            loss = partial(covariate_loss, self.network)
            return self.adapter(COVARIATE, number, loss, epochs, rank or ADAPTER_RANK)
        features = features_of(self.network, self.examples, "Reading clean features", self.progress)
        clean = dict(zip(self.examples.indices, torch.from_numpy(features), strict=True))
        loss = partial(damage_loss, self.network, clean)
        sizes = COVARIATE_VIEWS * epochs, rank or DAMAGE_RANK, _DAMAGE_LEARNING_RATE
        return self.adapter(COVARIATE, number, loss, *sizes, train_a=True)

    def adapter(
        self,
        name: str,
        number: int,
        loss: Loss,
        epochs: float,
        rank: int = ADAPTER_RANK,
        learning_rate: float = ADAPTER_LEARNING_RATE,
        *,
        train_a: bool = False,
    ) -> Adapter:
        """Trains one adapter on the frozen base.

        Adapters with different numbers project onto different random directions.
        """
        seed = self.seed + number
        lora = TrainableLora(self.network.backbone, rank, train_a=train_a, seed=seed)
        self._train(Stage(name, lora, self._backward(lora, loss), learning_rate, epochs, seed))
        return lora.adapter()

    def _backward(self, lora: TrainableLora, loss: Loss) -> partial[float]:
        return partial(backward_in_pieces, self.network, lora.to(self.network.device), loss)

    def _train(self, stage: Stage) -> None:
        train(stage, self.examples, self.work / f"{stage.name}.safetensors", self.progress)
