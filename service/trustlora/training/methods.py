"""The ways in which `fit` can train. Each refuses what does not suit it before it trains."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from rich.progress import Progress

from trustlora.calibration.tables import ScorerRows
from trustlora.decision.scores import ScoreName
from trustlora.errors import InvalidInput, some
from trustlora.lora.adapter import Adapter
from trustlora.training import quick
from trustlora.training.forecast import Workload, seconds_of
from trustlora.training.loop import BATCH_SIZE
from trustlora.training.options import FitOptions
from trustlora.training.prompts.gacoop import DIRECTIONS
from trustlora.training.prompts.text import TextTower
from trustlora.training.prompts.tuning import embed, step_count, tune
from trustlora.training.sagd.neighbours import BANK_SIZE, FEWEST_A_CLASS, with_neighbours
from trustlora.training.sagd.objective import PASSES_AN_IMAGE, Recipe, train_sagd
from trustlora.training.semantic import OUTLIERS_PER_KNOWN
from trustlora.training.splits import Say, Splits
from trustlora.training.stages import COVARIATE_VIEWS, Trainer
from trustlora.training.start import Start
from trustlora.training.task import PROBE_IMAGES


@dataclass(frozen=True)
class TrainingResult:
    """What a method has learnt, besides the network's head, which it changes in place."""

    task_delta: Adapter | None = None
    adapters: dict[str, Adapter] = field(default_factory=dict)
    record: dict[str, int] = field(default_factory=dict)
    scorer_rows: ScorerRows | None = None


class Method(Protocol):
    """A training method: `plan` checks the data and sizes the work, and `train` does it."""

    score: ScoreName
    """The score that the model's new tenants start with."""

    def plan(self, splits: Splits) -> Workload: ...

    def train(self, splits: Splits, work: Path, progress: Progress, say: Say) -> TrainingResult: ...


def method_for(options: FitOptions, start: Start) -> Method:
    if options.uses_prompt:
        return PromptTuning(options, start)
    if options.quick and not start.reference.is_classifier:
        return FrozenFeatures(options, start)
    return Sagd(options, start) if options.method == "sagd" else TrustLora(options, start)


@dataclass
class TrustLora:
    """The default method: a head and a task delta, then the covariate and semantic adapters."""

    options: FitOptions
    start: Start
    score: ScoreName = "fused"

    def plan(self, splits: Splits) -> Workload:
        options, images = self.options, len(splits.training)
        forward, trained = 0, 0.0
        if not self.start.reference.is_classifier:
            forward, trained = min(images, PROBE_IMAGES), max(options.epochs * images, BATCH_SIZE)
        if not options.no_adapters:
            forward += images * (options.recipe == "default")
            views = COVARIATE_VIEWS + 1 + OUTLIERS_PER_KNOWN
            trained += max(options.adapter_epochs * images, BATCH_SIZE) * views
        return Workload(forward, trained)

    def train(self, splits: Splits, work: Path, progress: Progress, say: Say) -> TrainingResult:
        options = self.options
        trainer = Trainer(self.start.network, splits.training, options.seed, work, progress)
        task_delta = None if self.start.reference.is_classifier else trainer.base(options.epochs)
        if options.no_adapters:
            return TrainingResult(task_delta)
        adapters = trainer.adapters(splits.outliers, options.adapter_epochs, options.recipe)
        return TrainingResult(task_delta, adapters)


@dataclass
class FrozenFeatures:
    """`--quick`: a head alone."""

    options: FitOptions
    start: Start
    score: ScoreName = "fused"

    def plan(self, splits: Splits) -> Workload:
        return Workload(2 * min(len(splits.training), quick.MOST_IMAGES), 0)

    def train(self, splits: Splits, work: Path, progress: Progress, say: Say) -> TrainingResult:
        rows = quick.fit_head(self.start.network, splits.training, self.options.seed, progress)
        return TrainingResult(scorer_rows=rows)


@dataclass
class Sagd:
    """Adversarial training with SaGD, scored by nearest neighbours."""

    options: FitOptions
    start: Start
    score: ScoreName = "knn"

    def plan(self, splits: Splits) -> Workload:
        labels, images = self.start.labels, len(splits.training)
        counts = np.bincount(splits.training.labels, minlength=len(labels))
        if scarce := [labels[i] for i in np.flatnonzero(counts < FEWEST_A_CLASS)]:
            raise InvalidInput(
                f"--method sagd scores by nearest neighbours, which takes {FEWEST_A_CLASS} "
                f"images a class besides those held out, and {some(scarce)} has fewer. Add images, "
                "or use --method gacoop."
            )
        forward = min(images, PROBE_IMAGES) + min(images, BANK_SIZE)
        return Workload(forward, PASSES_AN_IMAGE * self.options.epochs * images)

    def train(self, splits: Splits, work: Path, progress: Progress, say: Say) -> TrainingResult:
        network, seed = self.start.network, self.options.seed
        recipe = Recipe(self.options.epsilon, self.options.epochs)
        delta = train_sagd(
            network, splits.training, recipe, seed, work / "sagd.safetensors", progress
        )
        network.head = with_neighbours(network, splits.training, seed, progress)
        return TrainingResult(delta)


class PromptTuning:
    """A text head from the class names, with its prompt tuned on any training images."""

    score: ScoreName = "gl_mcm"

    def __init__(self, options: FitOptions, start: Start) -> None:
        self._options, self._network = options, start.network
        self._text = TextTower(start.network.backbone.source, start.labels, start.network.device)
        self._network.head = self._text.head(self._text.template)

    def plan(self, splits: Splits) -> Workload:
        if not (images := len(splits.training)):
            return Workload(0, 0)
        context = self._text.start.requires_grad_()
        one_way = seconds_of(
            lambda: torch.autograd.grad(self._text.for_gradients(context).sum(), context)[0].cpu()
        )
        # A step has a second backward pass, for G_o.
        return Workload(images, 0, 1.5 * one_way * step_count(images, self._options.epochs))

    def train(self, splits: Splits, work: Path, progress: Progress, say: Say) -> TrainingResult:
        options = self._options
        if not len(splits.training):
            return TrainingResult()
        shots, path = embed(self._network, splits.training, progress), work / "prompt.safetensors"
        direction = DIRECTIONS[options.method]
        prompt = tune(self._text, shots, direction, options.epochs, options.seed, path, progress)
        self._network.head = self._text.head(prompt.context)
        steps, conflicts = int(prompt.steps), int(prompt.conflicts)
        say(f"The two gradients conflicted in {conflicts:,} of {steps:,} steps.")
        return TrainingResult(record={"steps": steps, "conflicting_steps": conflicts})
