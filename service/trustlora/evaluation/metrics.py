"""Measures of selective classification. A higher score always means a more reliable answer.

Each takes optional row weights. Weights shaped (resamples, rows) give a value per resample, which
is how the bootstrap runs. A measure that is undefined, for lack of one kind of row, is NaN.
"""

from typing import Any

import numpy as np

from trustlora.decision.arrays import Flags, Floats, Integers


def share(part: Floats, whole: Floats) -> Any:
    """`part / whole`, or NaN where `whole` is 0."""
    return np.divide(part, whole, out=np.full(np.shape(part), np.nan), where=whole > 0)[()]


def _by_score(
    scores: Floats, weights: Floats | None, *subsets: Flags | bool
) -> tuple[Integers, list[Floats]]:
    """For each distinct score, highest first: its number of rows, and each subset's weight."""
    weights = np.ones(len(scores)) if weights is None else weights
    order = np.argsort(-scores, kind="stable")
    _, starts, sizes = np.unique(-scores[order], return_index=True, return_counts=True)
    return sizes, [np.add.reduceat((weights * s)[..., order], starts, axis=-1) for s in subsets]


def aurc(scores: Floats, wrong: Flags, weights: Floats | None = None) -> Any:
    """The mean over k of the error among the k highest scores, × 1000. Lower is better.

    Tied scores count as the average over their orders.
    """
    sizes, sums = _by_score(scores, weights, True, wrong)
    rows, errors = (np.repeat(column / sizes, sizes, axis=-1) for column in sums)
    risks = errors.cumsum(-1) / np.maximum(rows.cumsum(-1), 1e-300)
    return 1000 * share((rows * risks).sum(-1), rows.sum(-1))


def ause(scores: Floats, wrong: Flags, weights: Floats | None = None) -> Any:
    """The area between the risk curve and a perfect ranking's, × 1000."""
    return aurc(scores, wrong, weights) - aurc(1.0 - wrong, wrong, weights)


def augrc(scores: Floats, wrong: Flags, weights: Floats | None = None) -> Any:
    """The area under the share of all answers that are accepted and wrong, × 1000."""
    _, (rows, errors) = _by_score(scores, weights, True, wrong)
    return 1000 * share((rows * (errors.cumsum(-1) - errors / 2)).sum(-1), rows.sum(-1) ** 2)


def auroc(scores: Floats, positive: Flags, weights: Floats | None = None) -> Any:
    """The chance that a positive outscores a negative, with a tie as half."""
    _, (ups, downs) = _by_score(scores, weights, positive, ~positive)
    return share((downs * (ups.cumsum(-1) - ups / 2)).sum(-1), ups.sum(-1) * downs.sum(-1))


def fpr95(scores: Floats, positive: Flags, weights: Floats | None = None) -> Any:
    """The share of negatives that pass the strictest threshold that passes 95% of positives."""
    _, (ups, downs) = _by_score(scores, weights, positive, ~positive)
    total = ups.sum(-1)
    still_short = ups.cumsum(-1) - ups < (0.95 - 1e-12) * total[..., None]
    return share((downs * still_short).sum(-1), downs.sum(-1) * (total > 0))


def harmonic_mean(first: Floats, second: Floats) -> Any:
    return 2 * first * second / np.maximum(first + second, 1e-300)
