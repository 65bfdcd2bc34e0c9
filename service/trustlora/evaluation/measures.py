"""Every metric of some weighted answers, with bootstrap intervals."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import beta

from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.decision.reliability import ece
from trustlora.decision.traffic import Kind
from trustlora.evaluation import metrics
from trustlora.evaluation.trial import Answers

_MOST_WEIGHTS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class Estimate:
    """A metric's value, with its 95% interval."""

    value: float
    low: float
    high: float


Measures = dict[str, Estimate | None]
"""None where a metric is undefined, as AUC_sem is with no unknown images."""


def measure(answers: Answers, weights: Floats, resamples: int, seed: int) -> Measures:
    """Every metric of the answers under `(n,)` row weights, with 95% percentile intervals.

    The bootstrap draws a picture's copies, and a group, as one.
    """
    rows = np.flatnonzero(weights)
    _, units = np.unique(answers.trial.rows.groups[rows], return_inverse=True)
    count, random = int(units.max()) + 1, np.random.default_rng([seed, 7])
    step = max(_MOST_WEIGHTS_AT_ONCE // len(rows), 1)
    drawn = []
    for start in range(0, resamples, step):
        times = random.multinomial(count, np.full(count, 1 / count), min(step, resamples - start))
        drawn.append(_metrics(answers, rows, weights[rows] * times[:, units]))
    return {
        name: _estimate(value, np.concatenate([values[name] for values in drawn]))
        for name, value in _metrics(answers, rows, weights[rows]).items()
    }


def _metrics(answers: Answers, rows: Integers, weights: Floats) -> dict[str, Floats]:
    scores, wrong, accepted = answers.scores[rows], answers.wrong[rows], answers.accepted[rows]
    known = answers.trial.kinds[rows] != Kind.UNKNOWN

    def share(part: Flags, whole: Flags) -> Floats:
        return metrics.share(weights @ (part & whole), weights @ whole)

    auc_cov = metrics.auroc(scores, ~wrong, weights * known)
    auc_sem = metrics.auroc(scores, known, weights)
    return {
        "accuracy": share(~wrong, known),
        "aurc": metrics.aurc(scores, wrong, weights),
        "augrc": metrics.augrc(scores, wrong, weights),
        "ause": metrics.ause(scores, wrong, weights),
        "fpr95_known": metrics.fpr95(scores, known, weights),
        "fpr95_unknown": metrics.fpr95(-scores, ~known, weights),
        "auc_cov": auc_cov,
        "auc_sem": auc_sem,
        "f_auc": metrics.harmonic_mean(auc_cov, auc_sem),
        "ece": ece(answers.confidence[rows], wrong, weights),
        "coverage": share(accepted, np.ones(len(rows), bool)),
        "risk": share(wrong, accepted),
    }


def _estimate(value: Floats, drawn: Floats) -> Estimate | None:
    if np.isnan(value):
        return None
    defined = drawn[~np.isnan(drawn)]
    low, high = np.quantile(defined, [0.025, 0.975]) if len(defined) else (value, value)
    return Estimate(float(value), float(low), float(high))


def with_exact_bounds(share: Estimate, answers: Answers, weights: Floats) -> Estimate:
    """Widens a share's interval to at least Clopper and Pearson's.

    `weights` are those of the rows that it is a share of. The bootstrap alone is too narrow, since
    no resample has errors if none was seen.
    """
    _, units = np.unique(answers.trial.rows.groups, return_inverse=True)
    whole = np.bincount(units, weights)
    size = whole.sum() ** 2 / (whole**2).sum()  # Kish's effective number of pictures.
    inside, outside = share.value * size, (1 - share.value) * size
    low = beta.ppf(0.025, inside, outside + 1) if inside > 0 else 0.0
    high = beta.ppf(0.975, inside + 1, outside) if outside > 0 else 1.0
    return Estimate(share.value, min(share.low, float(low)), max(share.high, float(high)))
