"""Measures of selective classification."""

import numpy as np

from trustlora.decision.arrays import Flags, Floats


def aurc(scores: Floats, wrong: Flags) -> float:
    """The mean over k of the error among the k highest scores, × 1000. Lower is better.

    Tied scores count as the average over their orders.
    """
    _, group, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(group, wrong) / sizes, sizes).cumsum()
    return float(1000 * np.mean(errors / np.arange(1, len(scores) + 1)))
