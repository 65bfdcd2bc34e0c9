"""From a score to the probability that the label is right (Platt scaling)."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from trustlora.decision.arrays import Floats
from trustlora.decision.curve import Sample
from trustlora.decision.logistic import fit_logistic
from trustlora.decision.scorer import HIGHEST_SCORE, LOWEST_SCORE

_LEAST_SLOPE = 1e-3


@dataclass(frozen=True)
class Confidence:
    """A rising logistic map from a score to the probability that the label is right."""

    slope: float
    intercept: float

    @classmethod
    def fit(cls, sample: Sample) -> "Confidence":
        """Fits the map to a sample. With an empty one, the score is taken for the log-odds."""
        if not len(sample):
            return cls(1.0, 0.0)
        slope, intercept = fit_logistic(sample.scores[:, None], ~sample.wrong, sample.weights)
        if slope < _LEAST_SLOPE:
            # Even a useless score must map to a rising confidence, or thresholds have no inverse.
            intercept += (slope - _LEAST_SLOPE) * np.average(sample.scores, weights=sample.weights)
        return cls(max(float(slope), _LEAST_SLOPE), float(intercept))

    def of(self, scores: Floats) -> Floats:
        return expit(self.slope * scores + self.intercept)

    def score_at(self, confidence: float) -> float:
        """The score that has this confidence: the inverse of `of`."""
        score = (logit(confidence) - self.intercept) / self.slope
        return float(np.clip(score, LOWEST_SCORE, HIGHEST_SCORE))
