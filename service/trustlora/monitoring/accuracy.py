"""Accuracy without labels.

Mean confidence assumes the stated shares of clean, corrupted and unknown images, and so is too high
when unknowns grow. Here EM first finds the shares that explain the live scores (Saerens et al.
2002), and each kind then brings its own accuracy at each score.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from trustlora.decision.arrays import Floats, Integers
from trustlora.decision.curve import Sample
from trustlora.decision.traffic import Kind

_MOST_BINS = 30
_ROWS_A_BIN = 20
_ROUNDS = 100


@dataclass(frozen=True)
class AccuracyModel:
    """Each kind of image's distribution of scores, and its accuracy at each score.

    `edges` is (bins - 1,), and `chances` and `accuracies` are (kinds, bins).
    """

    edges: Floats
    chances: Floats
    """By kind and bin: the chance of a score in that bin."""
    accuracies: Floats

    @classmethod
    def fit(cls, sample: Sample, kinds: Integers) -> Self:
        bins = int(np.clip(len(sample) // _ROWS_A_BIN, 2, _MOST_BINS))
        # Equal weight on each kind puts enough edges among the low scores, where they differ.
        balance = 1 / np.bincount(kinds)[kinds]
        steps = np.arange(1, bins) / bins
        edges = np.quantile(sample.scores, steps, weights=balance, method="inverted_cdf")
        cells = kinds * bins + np.searchsorted(edges, sample.scores)
        # A kind that the tenant does not expect has no weight, but may come all the same.
        expected = np.bincount(kinds, sample.weights, len(Kind))[kinds]
        weights = np.where(expected > 0, sample.weights / np.maximum(expected, 1e-300), balance)
        total, right = (
            np.bincount(cells, w, len(Kind) * bins).reshape(-1, bins)[np.unique(kinds)]
            for w in (weights, weights * ~sample.wrong)
        )
        return cls(edges, total + 1e-9, right / (total + 1e-9))

    def estimate(self, scores: Floats) -> float:
        counts = np.bincount(np.searchsorted(self.edges, scores), minlength=len(self.edges) + 1)
        seen = counts / len(scores)
        shares = np.full(len(self.chances), 1 / len(self.chances))
        for _ in range(_ROUNDS):
            shares = shares * (self.chances @ (seen / (shares @ self.chances)))
        joint = shares[:, None] * self.chances
        return float(seen @ ((joint * self.accuracies).sum(axis=0) / joint.sum(axis=0)))
