"""The default score: a logistic regression on all the signals, plus the weaker of two of them.

The two are MSP and the feature distance. Each sees unknown classes that the other misses, and a
sum would let a very sure softmax outvote features that are far from every class. `fit_scorer`
finds the weights.
"""

from typing import Any

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.decision.logistic import log_odds
from trustlora.decision.scores.base import Score, ScoreInputs
from trustlora.decision.signals import DISTANCE_COLUMN, MSP_COLUMN

# 0 would be their mean. A hard minimum did worse on held-out classes that both signals see faintly.
_SHARPNESS = 0.5
_MANY_MIX_UPS, _DISTANCE_ALLOWANCE, _MSP_GAIN = 0.08, 1.4, 0.5


def _pair(signals: Floats) -> Floats:
    return np.column_stack([signals[:, MSP_COLUMN], -signals[:, DISTANCE_COLUMN]])


def usual_range(signals: Floats, mix_ups: float = 0) -> Floats:
    """`(2, 2)`: the two signals' means, then their standard deviations.

    The distance says little about mix-ups of known classes. The larger their share, `mix_ups`,
    the further the range is moved so that MSP is the weaker signal.
    """
    pair, lean = _pair(signals), min(mix_ups / _MANY_MIX_UPS, 1)
    means, spreads = pair.mean(axis=0), pair.std(axis=0) + 1e-6
    means[1] -= lean * _DISTANCE_ALLOWANCE * spreads[1]
    spreads[0] /= 1 + lean * _MSP_GAIN
    return np.stack([means, spreads])


def weaker_signal(signals: Floats, usual: Floats) -> Floats:
    """`(n,)`: a soft minimum of the two, each in standard deviations from its usual value."""
    standard = (_pair(signals) - usual[0]) / usual[1]
    return -np.logaddexp(*(-_SHARPNESS * standard).T) / _SHARPNESS


def fused(batch: ScoreInputs[Floats]) -> Floats:
    signals, fit = batch.signals, batch.scorer
    return log_odds(signals, fit.right) + fit.weaker * weaker_signal(signals, fit.usual)


def fused_in_torch(batch: ScoreInputs[Any]) -> Any:
    signals, fit = batch.signals, batch.scorer
    right, usual, weaker = map(signals.new_tensor, (fit.right, fit.usual, fit.weaker))
    pair = signals[:, [MSP_COLUMN, DISTANCE_COLUMN]] * signals.new_tensor([1, -1])
    soft_minimum = -(-_SHARPNESS * (pair - usual[0]) / usual[1]).logsumexp(1) / _SHARPNESS
    return log_odds(signals, right) + weaker * soft_minimum


SCORE = Score(fused, fused_in_torch, is_log_odds=True, fitted_id=lambda scorer: scorer.digest)
