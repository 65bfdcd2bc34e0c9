"""Simulated calibration tables, whose true risk is known in closed form."""

import numpy as np
from scipy.stats import norm

from trustlora.decision.table import Table

ERROR_RATES = np.array([0.03, 0.1, 1.0])
"""By kind: clean, corrupted, unknown."""
SEPARATION = 2.33
"""Right answers score this much higher than wrong ones, for an AUROC of 0.95."""


def simulate(random, known=1500, unknown=500, real_unknowns=True):
    kinds = np.repeat([0, 1, 2], [known, known, unknown])
    # A picture and its corrupted copy share their luck, as real ones do.
    difficulty, luck = (
        np.concatenate([draw[:known], draw])
        for draw in (random.random(known + unknown), random.normal(size=known + unknown))
    )
    wrong = difficulty < ERROR_RATES[kinds]
    scores = luck + SEPARATION * ~wrong
    certifies = np.concatenate([np.arange(count) % 3 > 0 for count in (known, known, unknown)])
    labels = np.where(kinds == 2, -1, wrong.astype(int))
    columns = kinds, certifies, labels, 0 * labels, {"fused": scores, "msp": scores}, ~certifies
    return Table("", {}, real_unknowns, int(random.integers(2**32)), None, *columns)


def true_coverage_and_risk(threshold, traffic):
    wrong = traffic.shares @ ERROR_RATES
    errors = wrong * norm.sf(threshold)
    coverage = errors + (1 - wrong) * norm.sf(threshold - SEPARATION)
    return coverage, errors / coverage
