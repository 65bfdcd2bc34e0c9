"""MSP, the fused score and TRUST as rankings of the same answers, each with its cost."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from trustlora.calibration.tables import Outputs
from trustlora.decision.scorer import Scorer
from trustlora.decision.traffic import Kind
from trustlora.evaluation.columns import COLUMNS
from trustlora.evaluation.measures import Measures, measure
from trustlora.evaluation.protocols import mixture_weights
from trustlora.evaluation.results import MetricOptions
from trustlora.evaluation.trial import Answers
from trustlora.images.preprocess import Pixels

# The others are about a threshold or a confidence, which TRUST does not have.
RANKING_COLUMNS = [c for c in COLUMNS if c.key not in ("coverage", "risk", "accuracy", "ece")]

Run = Callable[[Iterable[Pixels], int], Outputs]


@dataclass(frozen=True)
class Ranking:
    """One score's metrics, and the time that it takes."""

    measures: Measures
    seconds_per_image: float


@dataclass(frozen=True)
class Rankings:
    """Several scores' results on the same images, by score."""

    images: int
    mean_trust_steps: float
    scores: dict[str, Ranking]


def compare_rankings(
    answers: Answers, scorer: Scorer, run: Run, run_trust: Run, most: int, method: MetricOptions
) -> Rankings:
    """Measures MSP, the fused score and TRUST on the same answers.

    It takes a random `most` images of the `overall` slice, since TRUST costs many passes each.
    """
    trial = answers.trial
    clean, corrupted, unknown = (trial.kinds == kind for kind in Kind)
    known = corrupted if corrupted.any() else clean
    random = np.random.default_rng([method.seed, 8])
    strangers = random.permutation(np.flatnonzero(unknown))[: most // 3]
    others = random.permutation(np.flatnonzero(known))[: most - len(strangers)]
    rows = np.concatenate([others, strangers])
    chosen = np.isin(np.arange(len(trial)), rows)
    weights = mixture_weights(method.mixture, known & chosen, unknown & chosen, answers.wrong)

    def timed(work: Run) -> tuple[Outputs, float]:
        begun = time.perf_counter()
        return work(map(trial.view, rows), len(rows)), (time.perf_counter() - begun) / len(rows)

    (outputs, one_pass), ((trust, steps), many_passes) = timed(run), timed(run_trust)
    rankings = {}
    for name, own, seconds in (
        ("msp", scorer("msp", *outputs)[0], one_pass),
        ("fused", scorer("fused", *outputs)[0], one_pass),
        ("trust", trust, many_passes),
    ):
        scores = np.zeros(len(trial))
        scores[rows] = own
        measures = measure(replace(answers, scores=scores), weights, method.resamples, method.seed)
        rankings[name] = Ranking({c.key: measures[c.key] for c in RANKING_COLUMNS}, seconds)
    return Rankings(len(rows), float(steps.mean()), rankings)
