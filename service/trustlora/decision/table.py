"""One mix's scores on held-out images: all that it takes to turn a rule into a threshold."""

from dataclasses import dataclass

import numpy as np

from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.decision.curve import Sample
from trustlora.decision.scores import ScoreName, Scorer
from trustlora.decision.traffic import Kind, Traffic


@dataclass(frozen=True, eq=False)
class Table:
    """Each array has a row per image. The n-th corrupted row is a copy of the n-th clean one."""

    mix: str
    coefficients: dict[str, float]
    real_unknowns: bool
    """False if its unknowns are like those trained on, which are too easy to certify anything."""
    draw_seed: int
    """Kept, since drawing until a certificate appears would void it. It differs between sets of
    images: one seed for all would give every model the same lucky or unlucky share of unknowns."""
    scorer: Scorer
    kinds: Integers
    certifies: Flags
    """False for the images that fitted the scorer."""
    labels: Integers
    """-1 for an unknown class."""
    predicted: Integers
    fused: Floats
    msp: Floats

    @property
    def wrong(self) -> Flags:
        return self.predicted != self.labels

    def everything(self, score: ScoreName, traffic: Traffic) -> Sample:
        return Sample(self._scores(score), self.wrong, traffic.weights(self.kinds))

    def guide(self, score: ScoreName, traffic: Traffic) -> Sample:
        """The images that may be looked at before testing."""
        rows = ~self.certifies
        return Sample(
            self._scores(score)[rows], self.wrong[rows], traffic.weights(self.kinds[rows])
        )

    def certifying(self, score: ScoreName, traffic: Traffic) -> Sample:
        clean, corrupted, unknown = (
            np.flatnonzero(self.certifies & (self.kinds == kind)) for kind in Kind
        )
        rows = traffic.draw(clean, corrupted, unknown, self.draw_seed)
        return Sample.unweighted(self._scores(score)[rows], self.wrong[rows])

    def _scores(self, score: ScoreName) -> Floats:
        return (self.fused if score == "fused" else self.msp).astype(np.float64)
