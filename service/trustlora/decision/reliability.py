"""Expected calibration error: how far stated confidence is from real accuracy."""

from typing import Any

import numpy as np

from trustlora.decision.arrays import Flags, Floats, Integers

ECE_BINS = 15


def confidence_bins(confidence: Floats) -> Integers:
    return np.minimum((confidence * ECE_BINS).astype(int), ECE_BINS - 1)


def ece(confidence: Floats, wrong: Flags, weights: Floats | None = None) -> Any:
    """The mean gap between confidence and accuracy, over equally wide bins of confidence.

    Weights shaped (resamples, rows) give a value per resample.
    """
    weights = np.ones(len(confidence)) if weights is None else weights
    gaps = (weights * (confidence - ~wrong)) @ np.eye(ECE_BINS)[confidence_bins(confidence)]
    with np.errstate(invalid="ignore"):
        return np.abs(gaps).sum(-1) / weights.sum(-1)
