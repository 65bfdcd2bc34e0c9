"""Whether labels show `max_risk` broken, by a test that may be read after every label.

The evidence is a weighted sum of likelihood ratios of higher error rates against `max_risk`. While
the promise holds it is a supermartingale, so by Ville's inequality the chance that it ever reaches
20 is at most 5%. A new bet starts every 250 labels, or a long healthy past would hide a new fault.
"""

import math

import numpy as np
from scipy.special import logsumexp

from trustlora.decision.arrays import Flags, Floats

ALARM_LEVEL = math.log(20)
_BET_EVERY = 250
_MULTIPLES = np.array([1.5, 2, 4, 8])


def _gains(max_risk: float | Floats) -> tuple[Floats, Floats]:
    """Each alternative's log-likelihood ratio, in a row, for a wrong answer and for a right one."""
    rates = np.minimum(_MULTIPLES[:, None] * max_risk, (1 + max_risk) / 2)
    return np.log(rates / max_risk), np.log((1 - rates) / (1 - max_risk))


def log_wealth(wrong: Flags, max_risk: float | Floats, earlier: int = 0) -> Floats:
    """The evidence, shaped (alternatives, labels), after each label of `wrong`.

    `max_risk` is one budget, or each label's own. The `earlier` labels before them are forgotten,
    and so are their bets.
    """
    for_wrong, for_right = _gains(max_risk)
    totals = np.cumsum(np.where(wrong, for_wrong, for_right), axis=1)
    places = earlier + np.arange(len(wrong))
    number = places // _BET_EVERY + 1.0
    stakes = np.where(places % _BET_EVERY == 0, -np.log(number * (number + 1)), -np.inf)
    before = np.pad(totals, ((0, 0), (1, 0)))[:, :-1]
    return totals + np.logaddexp.accumulate(stakes - before, axis=1) - math.log(len(_MULTIPLES))


def is_broken(wealth: Floats) -> bool:
    """Whether the alarm is up. It stays until later labels have taken all the evidence back."""
    evidence = logsumexp(wealth, axis=0)
    decisive = evidence[(evidence >= ALARM_LEVEL) | (evidence < 0)]
    return bool(len(decisive) and decisive[-1] > 0)


def labels_to_break(wealth: Floats, max_risk: float, rate: float) -> int | None:
    """About how many more labels raise the alarm, if a share `rate` of them is wrong."""
    for_wrong, for_right = _gains(max_risk)
    growth = (rate * for_wrong + (1 - rate) * for_right).ravel()
    if not (grows := growth > 0).any():
        return None
    return max(math.ceil(((ALARM_LEVEL - wealth[grows, -1]) / growth[grows]).min()), 1)
