"""Finds where, in a sequence of yes and no, yes became more common."""

import math

import numpy as np
from scipy.special import xlogy

from trustlora.decision.arrays import Flags, Floats

# Beyond log(length). A steady sequence is then split in under 1% of cases.
_MARGIN = 2.0


def _log_likelihood(count: Floats, size: Floats) -> Floats:
    return xlogy(count, count / size) + xlogy(size - count, 1 - count / size)


def last_rise(flags: Flags) -> int:
    """The index from which the rate has stayed up, or 0 where it never clearly rose."""
    if len(flags) < 2:
        return 0
    sizes, counts = np.arange(1.0, len(flags) + 1), np.cumsum(flags, dtype=np.float64)
    before, after = (counts[:-1], sizes[:-1]), (counts[-1] - counts[:-1], sizes[-1] - sizes[:-1])
    gain = _log_likelihood(*before) + _log_likelihood(*after) - _log_likelihood(counts, sizes)[-1]
    gain[after[0] / after[1] <= before[0] / before[1]] = 0
    if gain.max() < math.log(len(flags)) + _MARGIN:
        return 0
    split = int(gain.argmax()) + 1
    return split + last_rise(flags[split:])
