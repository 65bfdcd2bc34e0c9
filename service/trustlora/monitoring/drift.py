"""The drift alarm: too many of the latest scores lie in calibration's lowest fifth.

Only low scores count, since traffic that is easier than expected breaks no promise.
"""

import math
from functools import lru_cache

import numpy as np
from scipy.stats import beta, binom

from trustlora.decision.arrays import Floats
from trustlora.monitoring.onset import last_rise
from trustlora.monitoring.window import Window

WINDOW = 500
LOW_SHARE = 0.2
FEWEST_SCORES = 100

_RUN_LENGTH = 100_000
# Half of the 1% that is promised, since the formula is an approximation.
_FALSE_ALARM_CHANCE = 0.005


@lru_cache(maxsize=1024)
def alarm_limit(reference_size: int) -> int:
    """The number of low scores in a window that chance rarely reaches in a whole long run.

    A finite reference puts its 20th percentile a little off, so the true rate of low scores is
    averaged over its Beta distribution. For each rate, a moving count first reaches k at about
    (k / window − rate) · P(count = k) a step.
    """
    low, high = LOW_SHARE * reference_size + 1, (1 - LOW_SHARE) * reference_size
    rates = np.linspace(beta.ppf(1e-6, low, high), beta.isf(1e-6, low, high), 200)
    density = beta.pdf(rates, low, high)
    limits = np.arange(math.ceil(LOW_SHARE * WINDOW), WINDOW + 1)[:, None]
    crossings = np.maximum(limits / WINDOW - rates, 0) * binom.pmf(limits, WINDOW, rates)
    quiet = binom.cdf(limits - 1, WINDOW, rates) * np.exp(-_RUN_LENGTH * crossings)
    is_rare = 1 - quiet @ density / density.sum() <= _FALSE_ALARM_CHANCE
    return int(limits[is_rare.argmax(), 0]) if is_rare.any() else WINDOW


def distance(percentiles: Floats) -> float:
    """Kolmogorov and Smirnov's one-sided distance: 0 for scores no lower than calibration's."""
    ranked = np.sort(percentiles)
    return float((np.arange(1, len(ranked) + 1) / len(ranked) - ranked).max())


class DriftTest:
    """The alarm on a moving window of distinct images, raised when too many score low."""

    def __init__(self) -> None:
        self.window = Window(WINDOW, columns=4, low_under=LOW_SHARE)
        self.limit = self.low = 0
        self.alarm = False
        self.onset = 0.0
        """While the alarm is up: when the shift seems to have begun, as far as the window sees."""
        self._added_under_limit = 0

    @property
    def is_normal(self) -> bool:
        """Well under the limit, or an alarm near it would come and go with every image."""
        return self._low_when_full <= (self.limit + LOW_SHARE * WINDOW) / 2

    @property
    def _low_when_full(self) -> float:
        """Counts the window's empty places as ordinary traffic, so a gross shift shows early.

        They add no variance, so a window that is part full is the less likely to alarm falsely.
        """
        size = len(self.window)
        empty = WINDOW - size if size >= FEWEST_SCORES else 0
        return self.low + LOW_SHARE * empty

    def add(
        self,
        image: int,
        percentile: float,
        now: float,
        limit: int,
        score: float = 0,
        scale: int = 0,
    ) -> bool:
        """Adds an image, with its baseline's `alarm_limit`. False for a repeat."""
        # Scores beside a thinner baseline keep its higher limit for as long as they are here.
        if limit >= self.limit or self._added_under_limit >= WINDOW:
            self.limit, self._added_under_limit = limit, 0
        is_new = self.window.add(image, percentile, now, score, scale)
        self._added_under_limit += is_new
        self.low = self.window.low
        if self.alarm:
            self.alarm = not self.is_normal
        elif self._low_when_full >= self.limit:
            percentiles, times, *_ = self.window.columns()
            self.alarm, self.onset = True, float(times[last_rise(percentiles < LOW_SHARE)])
        return is_new
