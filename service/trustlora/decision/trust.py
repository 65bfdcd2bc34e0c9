"""How TRUST is run, and the calibration images' TRUST scores that give a new one its place."""

from dataclasses import dataclass

import numpy as np

from trustlora.decision.arrays import Floats, Integers
from trustlora.decision.traffic import Traffic


@dataclass(frozen=True)
class TrustSettings:
    """The hyperparameters of TRUST's optimisation."""

    temperature: float = 1.0
    penalty: float = 0.001
    """λ, on the L1 norm of the change to the normalised image."""
    learning_rate: float = 0.001
    most_steps: int = 10
    patience: int = 2
    """An image stops after this many steps in a row that gain less than 1% on its best objective.
    One is too few, since Adam's first step overshoots."""


TRUST = TrustSettings()


class Stopping:
    """Early stopping for a batch of TRUST optimisations, image by image."""

    def __init__(self, images: int, settings: TrustSettings) -> None:
        self._patience = settings.patience
        self._best = np.full(images, np.inf)
        self._idle_steps = np.zeros(images, int)

    def still_moving(self, rows: Integers, objectives: Floats) -> Integers:
        """Records a step's objectives for `rows`, and returns the rows that should go on."""
        gains = objectives < 0.99 * self._best[rows]
        self._best[rows[gains]] = objectives[gains]
        self._idle_steps[rows] = np.where(gains, 0, self._idle_steps[rows] + 1)
        return rows[self._idle_steps[rows] < self._patience]


def spread_out(scores: Floats) -> Floats:
    """TRUST scores on a log scale. Cosines crowd near 1, and this makes their gaps comparable."""
    return -np.log(1 - scores + 1e-12)


@dataclass(frozen=True, eq=False)
class TrustReference:
    """Some calibration images' TRUST scores and kinds under one mix, each `(n,)`."""

    settings: TrustSettings
    scores: Floats
    kinds: Integers

    def percentiles(self, scores: Floats, traffic: Traffic) -> Floats:
        """The share of that traffic with a lower score, counting a tie as half."""
        order = np.argsort(self.scores)
        shares = np.append(0, np.cumsum(traffic.weights(self.kinds)[order]))
        below, through = (np.searchsorted(self.scores[order], scores, s) for s in ("left", "right"))
        return ((shares[below] + shares[through]) / 2).clip(0, 1)
