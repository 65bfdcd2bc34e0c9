"""The maximum mean discrepancy between live and reference TRUST scores (Gretton et al. 2012)."""

import math

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.decision.trust import spread_out


def trust_mmd(live: Floats, reference: Floats, weights: Floats) -> float:
    """The root of the unbiased estimate, under a Gaussian kernel as wide as the reference's
    median gap."""
    live, reference = spread_out(live), spread_out(reference)
    gaps = np.abs(reference[:, None] - reference)[np.triu_indices(len(reference), 1)]
    width = max(float(np.median(gaps)), 1e-6)

    def mean_kernel(first: Floats, second: Floats, pairs: Floats) -> float:
        kernel = np.exp(-(((first[:, None] - second) / width) ** 2) / 2)
        return float((kernel * pairs).sum() / max(pairs.sum(), 1e-300))

    squared = (
        mean_kernel(live, live, 1 - np.eye(len(live)))
        + mean_kernel(reference, reference, np.outer(weights, weights) - np.diag(weights**2))
        - 2 * mean_kernel(live, reference, np.outer(np.ones(len(live)), weights))
    )
    return math.sqrt(max(squared, 0))
