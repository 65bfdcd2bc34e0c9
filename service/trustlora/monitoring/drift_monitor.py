"""The drift monitor, which compares one tenant's recent scores with a baseline."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.decision.traffic import Traffic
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
    distance: float | None
    estimated_accuracy: float | None
    expected_accuracy: float
    trust_mmd: float | None


@dataclass(frozen=True)
class ScoreHistogram:
    """Calibration's and recent scores, as shares by bin. The outer bins hold the tails too."""

    edges: list[float]
    calibration: list[float]
    recent: list[float]


class DriftMonitor:
    """One tenant's recent scores against one baseline, in a fixed amount of memory."""

    def __init__(self, baseline: Baseline, traffic: Traffic) -> None:
        self.baseline = baseline
        self._traffic = traffic
        self._test = drift.DriftTest(max(baseline.size, 1))
        self._trust = Window(_TRUST_WINDOW, columns=1)
        self._trust_reference: TrustReference | None = None
        self._reading: Drift | None = None
        self._lock = threading.Lock()

    @property
    def alarm(self) -> bool:
        return self._test.alarm

    @property
    def onset(self) -> float | None:
        return self._test.onset

    def observe(self, images: Sequence[int], scores: Floats, now: float) -> list[float]:
        """Adds n images' fingerprints and scores, and returns the percentiles of the new images."""
        if not self.baseline.size:
            return []
        percentiles = self.baseline.percentiles(scores).tolist()
        with self._lock:
            self._reading = None
            rows = zip(images, percentiles, scores, strict=True)
            return [row[1] for row in rows if self._test.add(*row, now)]

    def observe_trust(
        self, images: Sequence[int], scores: Sequence[float], reference: TrustReference | None
    ) -> None:
        with self._lock:
            self._reading, self._trust_reference = None, reference
            for image, score in zip(images, scores, strict=True):
                self._trust.add(image, score)

    def reading(self) -> Drift:
        with self._lock:
            self._reading = self._reading or self._read()
            return self._reading

    def histogram(self) -> ScoreHistogram:
        if not self.baseline.size:
            return ScoreHistogram([], [], [])
        with self._lock:
            _, scores, _ = self._test.window.columns()
        usual = self.baseline.quantiles
        low, high = np.quantile(usual, [0.002, 0.998])
        edges = np.linspace(low, max(high, low + 1e-3), _BINS + 1)

        def shares(values: Floats) -> list[float]:
            counts, _ = np.histogram(values.clip(edges[0], edges[-1]), edges)
            return (counts / max(len(values), 1)).tolist()

        return ScoreHistogram(edges.tolist(), shares(usual), shares(scores))

    def _read(self) -> Drift:
        percentiles, scores, _ = self._test.window.columns()
        needed = max(drift.FEWEST_SCORES - len(scores), 0)
        model = self.baseline.accuracy_model
        return Drift(
            alarm=self._test.alarm,
            images=len(scores),
            images_needed=needed,
            window=drift.WINDOW,
            low_scores=self._test.low,
            low_score_limit=self._test.limit,
            distance=None if needed else drift.distance(percentiles),
            estimated_accuracy=model.estimate(scores) if model and not needed else None,
            expected_accuracy=self.baseline.accuracy,
            trust_mmd=self._mmd(),
        )

    def _mmd(self) -> float | None:
        reference = self._trust_reference
        if reference is None or len(self._trust) < _FEWEST_TRUST_SCORES:
            return None
        weights = self._traffic.weights(reference.kinds)
        return trust_mmd(self._trust.columns()[0], reference.scores, weights)
