"""The drift monitor, which compares one tenant's recent scores with a baseline."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.decision.trust import TrustReference
from trustlora.monitoring import drift
from trustlora.monitoring.baseline import Baseline
from trustlora.monitoring.mmd import trust_mmd
from trustlora.monitoring.window import Window

_TRUST_WINDOW = 200
_FEWEST_TRUST_SCORES = 20
_BINS = 24


@dataclass(frozen=True)
class Drift:
    """What the latest distinct images say of drift. A statistic is None while it has too few."""

    alarm: bool
    images: int
    """Distinct ones in the window."""
    images_needed: int
    window: int
    low_scores: int
    """Those in calibration's lowest fifth."""
    low_score_limit: int
    """For a full window. In one that is part full, a fifth of the empty places count as low."""
    distance: float | None
    estimated_accuracy: float | None
    expected_accuracy: float
    trust_mmd: float | None
    since: datetime | None = None
    """While the alarm is up: about when the traffic shifted."""


@dataclass(frozen=True)
class ScoreHistogram:
    """Calibration's and recent scores, as shares by bin. The outer bins hold the tails too."""

    edges: list[float]
    calibration: list[float]
    recent: list[float]


class DriftMonitor:
    """One tenant's recent scores, in a fixed amount of memory.

    Each score is kept as its percentile in its own plan's baseline. Those stay comparable when α or
    an adapter changes, so the alarm goes on across plans. Raw scores are read only on one scale.
    """

    def __init__(self) -> None:
        self._test = drift.DriftTest()
        self._trust = Window(_TRUST_WINDOW, columns=2)
        self._trust_reference: TrustReference | None = None
        self._reading: tuple[Baseline, Drift] | None = None
        self._lock = threading.Lock()

    @property
    def alarm(self) -> bool:
        return self._test.alarm

    @property
    def onset(self) -> float:
        return self._test.onset

    def times(self) -> Floats:
        """When each picture in the window first came, (pictures,)."""
        with self._lock:
            return self._test.window.columns()[1]

    def is_normal_since(self, start: float) -> bool:
        """Whether a whole window of images that all came after `start` shows no drift."""
        window = self._test.window
        return self._test.is_normal and len(window) == drift.WINDOW and window.oldest[1] > start

    def observe(
        self, baseline: Baseline, images: Sequence[int], scores: Floats, now: float
    ) -> list[float]:
        """Adds n pictures and their scores, and returns the percentiles of the new pictures."""
        if not baseline.size:
            return []
        limit, scale = drift.alarm_limit(baseline.size), int(baseline.scale, 16)
        rows = zip(images, baseline.percentiles(scores).tolist(), scores.tolist(), strict=True)
        with self._lock:
            self._reading = None
            return [p for i, p, score in rows if self._test.add(i, p, now, limit, score, scale)]

    def observe_trust(
        self,
        baseline: Baseline,
        images: Sequence[int],
        scores: Sequence[float],
        reference: TrustReference | None,
    ) -> None:
        with self._lock:
            self._reading, self._trust_reference = None, reference
            for image, score in zip(images, scores, strict=True):
                self._trust.add(image, score, int(baseline.scale, 16))

    def reading(self, baseline: Baseline) -> Drift:
        with self._lock:
            if not self._reading or self._reading[0] is not baseline:
                self._reading = baseline, self._read(baseline)
            return self._reading[1]

    def histogram(self, baseline: Baseline) -> ScoreHistogram:
        if not baseline.size:
            return ScoreHistogram([], [], [])
        with self._lock:
            scores = _on_scale(self._test.window, baseline)
        low, high = np.quantile(baseline.quantiles, [0.002, 0.998])
        edges = np.linspace(low, max(high, low + 1e-3), _BINS + 1)

        def shares(values: Floats) -> list[float]:
            counts, _ = np.histogram(values.clip(edges[0], edges[-1]), edges)
            return (counts / max(len(values), 1)).tolist()

        return ScoreHistogram(edges.tolist(), shares(baseline.quantiles), shares(scores))

    def _read(self, baseline: Baseline) -> Drift:
        percentiles, scores = self._test.window.columns()[0], _on_scale(self._test.window, baseline)
        needed = max(drift.FEWEST_SCORES - len(percentiles), 0)
        model = baseline.accuracy_model if len(scores) >= drift.FEWEST_SCORES else None
        return Drift(
            alarm=self._test.alarm,
            images=len(percentiles),
            images_needed=needed,
            window=drift.WINDOW,
            low_scores=self._test.low,
            low_score_limit=self._test.limit or drift.alarm_limit(max(baseline.size, 1)),
            distance=None if needed else drift.distance(percentiles),
            estimated_accuracy=model.estimate(scores) if model else None,
            expected_accuracy=baseline.accuracy,
            trust_mmd=self._mmd(baseline),
        )

    def _mmd(self, baseline: Baseline) -> float | None:
        reference, scores = self._trust_reference, _on_scale(self._trust, baseline)
        if reference is None or len(scores) < _FEWEST_TRUST_SCORES:
            return None
        return trust_mmd(scores, reference.scores, baseline.traffic.weights(reference.kinds))


def _on_scale(window: Window, baseline: Baseline) -> Floats:
    """The scores on a baseline's scale, from a window whose last columns are score and scale."""
    *_, scores, scales = window.columns()
    return scores[scales == int(baseline.scale, 16)]
