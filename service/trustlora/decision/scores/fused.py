"""The weaker of MSP and the feature distance. Each sees unknown classes that the other misses.

A sum would let a very sure softmax outvote features that are far from every class.
"""

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.decision.signals import DISTANCE_COLUMN, MSP_COLUMN

# 0 would be their mean. A hard minimum did worse on held-out classes that both signals see faintly.
SHARPNESS = 0.5


def _pair(measured: Floats) -> Floats:
    return np.column_stack([measured[:, MSP_COLUMN], -measured[:, DISTANCE_COLUMN]])


def usual_range(measured: Floats) -> Floats:
    """The two signals' means, then their deviations."""
    pair = _pair(measured)
    return np.stack([pair.mean(axis=0), pair.std(axis=0) + 1e-6])


def weaker_signal(measured: Floats, usual: Floats) -> Floats:
    """A soft minimum of the two, each in deviations from its usual value."""
    standard = (_pair(measured) - usual[0]) / usual[1]
    return -np.logaddexp(*(-SHARPNESS * standard).T) / SHARPNESS
