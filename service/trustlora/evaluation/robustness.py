"""How a policy fares when someone who holds the model perturbs its images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor

from trustlora.calibration.offline import OfflineRunner
from trustlora.datasets.views import UNKNOWN, Examples
from trustlora.decision.decider import Decider
from trustlora.decision.scorer import Scorer
from trustlora.decision.scores import ScoreName
from trustlora.decision.traffic import Kind
from trustlora.engine.reference import ReferenceRunner
from trustlora.evaluation.columns import COLUMNS
from trustlora.evaluation.measures import Measures, measure
from trustlora.evaluation.perturbations import (
    LabelPerturbation,
    ViewNetwork,
    against_labels,
    ascend,
)
from trustlora.evaluation.protocols import mixture_weights
from trustlora.evaluation.results import MetricOptions
from trustlora.evaluation.score_gradients import differentiable_score
from trustlora.evaluation.trial import Answers, Trial
from trustlora.lora.mix import Mix
from trustlora.model.network import Network, tensor_cores

Perturbation = Literal[LabelPerturbation, "score"]

ROBUSTNESS_COLUMNS = [
    c for c in COLUMNS if c.key in ("coverage", "risk", "accuracy", "auc_sem", "fpr95_known")
]


@dataclass(frozen=True)
class Perturber:
    """A white-box attack on a network and its score, within `epsilon` levels of 255."""

    network: Network
    scorer: Scorer
    score: ScoreName
    epsilon: int
    steps: int
    seed: int
    progress: Progress

    @tensor_cores()
    def __call__(self, kind: Perturbation, examples: Examples) -> Examples:
        """Perturbed copies of the examples, appended to the same file.

        `score` lowers a known image's score, and raises an unknown one's.
        """
        run, device = ViewNetwork(self.network), self.network.device
        generator = torch.Generator().manual_seed(self.seed)
        indices: list[int] = []
        size = self.network.images_at_once(16 if device.type == "cpu" else 128)

        def changed(views: Tensor, labels: Tensor) -> Tensor:
            if kind != "score":
                return against_labels(kind, run, views, labels, self.epsilon, self.steps, generator)
            signs = torch.where(labels == UNKNOWN, 1, -1)
            score = differentiable_score(self.scorer, self.score)

            def harm(views: Tensor) -> Tensor:
                return signs * score(*run(views))

            return ascend(harm, views, self.epsilon, self.steps, generator)

        bar = self.progress.add_task(f"Perturbing: {kind}", total=len(examples))
        for batch in examples.batches(size):
            views = torch.tensor(np.stack(list(batch)), device=device).float()
            pixels = changed(views, torch.tensor(batch.labels, device=device)).byte().cpu().numpy()
            indices += map(examples.file.append, pixels)
            self.progress.advance(bar, len(batch))
        return replace(examples, indices=np.array(indices, np.int64))


@dataclass(frozen=True)
class Robustness:
    """A policy's metrics under each kind of perturbation."""

    epsilon: int
    steps: int
    known_images: int
    unknown_images: int
    perturbations: dict[str, Measures]
    """`none` is the same images as they were."""


def measure_robustness(
    perturb: Perturber,
    kinds: Sequence[Perturbation],
    mix: Mix,
    decider: Decider,
    images: tuple[Examples, Examples],
    most: int,
    method: MetricOptions,
) -> Robustness:
    """Measures a policy under each of `kinds`.

    It takes at most `most` known images, and as many unknown ones, which only `score` changes.
    """
    random = np.random.default_rng([method.seed, 9])
    known, unknown = (part.take(random.permutation(len(part))[:most]) for part in images)
    sets = {"none": (known, unknown)}
    with ReferenceRunner(perturb.network).under(mix):
        for kind in dict.fromkeys(kinds):
            attacked = perturb(kind, known)
            sets[kind] = attacked, perturb(kind, unknown) if kind == "score" else unknown
    runner, results = OfflineRunner(perturb.network, perturb.progress), {}
    for name, pair in sets.items():
        trial = Trial.arrange(*pair, 0, method.seed)
        outputs = runner.run(f"Evaluating: {name}", mix, trial.views(), len(trial))
        answers, is_known = Answers.of(trial, decider, outputs), trial.kinds != Kind.UNKNOWN
        weights = mixture_weights("fixed", is_known, ~is_known, answers.wrong)
        measures = measure(answers, weights, method.resamples, method.seed)
        results[name] = {column.key: measures[column.key] for column in ROBUSTNESS_COLUMNS}
    return Robustness(perturb.epsilon, perturb.steps, len(known), len(unknown), results)
