"""The baseline: the scores that a threshold was set on, which live scores are compared with."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.decision.curve import Sample
from trustlora.decision.decider import Decider
from trustlora.decision.table import Table
from trustlora.decision.traffic import Kind, Traffic
from trustlora.monitoring.accuracy import AccuracyModel

_QUANTILES = 1000


@dataclass(frozen=True)
class Baseline:
    """Calibration's scores as 1,000 `quantiles`, with their accuracy."""

    quantiles: Floats
    size: int
    """The number of independent images that it is worth. At 0 nothing can be compared with it."""
    accuracy: float
    accuracy_model: AccuracyModel | None
    traffic: Traffic
    scale: str = "0"
    """In hex. Live scores can be compared with one another only where this is equal."""

    @classmethod
    def of(cls, decider: Decider) -> Self:
        # Drift is a change in the images, whichever labels the policy accepts.
        table, rule = decider.table, replace(decider.rule, accept_labels=None)
        usual = table.everything(rule)
        if decider.audited is not None:
            sample, size = decider.audited.sample(rule), len(decider.audited)
        elif table.is_empty:
            return cls(np.zeros(0), 0, 0.0, None, rule.traffic)
        else:
            sample, size = usual, _independent_images(table, usual)
        model = None if table.is_empty else AccuracyModel.fit(usual, table.kinds)
        steps = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        quantiles = np.quantile(sample.scores, steps, weights=sample.weights, method="inverted_cdf")
        accuracy = float(np.average(~sample.wrong, weights=sample.weights))
        return cls(quantiles, size, accuracy, model, rule.traffic)

    def percentiles(self, scores: Floats) -> Floats:
        """Each score's place from 0 to 1. A tie takes the higher, so it never looks like drift."""
        return self.quantiles.searchsorted(scores, side="right") / _QUANTILES


def _independent_images(table: Table, sample: Sample) -> int:
    """Kish's effective size, with a picture and its copy as one, and a group as one."""
    clean, corrupted, unknown = (sample.weights[table.kinds == kind] for kind in Kind)
    pictures = np.concatenate([clean + corrupted, unknown])
    per_group = np.count_nonzero(~table.fits) / max(int(table.certifies.sum()), 1)
    return max(round(pictures.sum() ** 2 / (pictures**2).sum() / max(per_group, 1)), 1)
