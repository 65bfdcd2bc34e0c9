"""One mix's scores on held-out images: all that it takes to turn a rule into a threshold."""

from dataclasses import dataclass, field

import numpy as np

from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.decision.curve import Sample
from trustlora.decision.rule import Rule
from trustlora.decision.scorer import Scorer
from trustlora.decision.scores import OwnScore
from trustlora.decision.traffic import Kind
from trustlora.decision.trust import TrustReference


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
    labels: Integers
    """-1 for an unknown class."""
    predicted: Integers
    fused: Floats
    msp: Floats
    fits: Flags
    """The images that fitted the scorer. Those that do neither share a group with one that
    certifies, so they are no new evidence and must not be looked at beforehand."""
    unseen: bool = True
    """False if the network may have been trained on these images."""
    trust: TrustReference | None = None
    own: dict[OwnScore, Floats] = field(default_factory=dict)

    @classmethod
    def empty(cls, mix: str, scorer: Scorer) -> "Table":
        """For a model that was made from its classes' names alone."""
        numbers, flags, scores = (np.zeros(0, kind) for kind in (np.int64, bool, np.float32))
        columns = numbers, flags, numbers, numbers, scores, scores, flags
        return cls(
            mix, {}, False, 0, scorer, *columns, own=dict.fromkeys(scorer.own_scores, scores)
        )

    @property
    def is_empty(self) -> bool:
        return not len(self.kinds)

    @property
    def wrong(self) -> Flags:
        return self.predicted != self.labels

    def everything(self, rule: Rule) -> Sample:
        return self._weighted(rule, np.arange(len(self.kinds)))

    def guide(self, rule: Rule) -> Sample:
        """The images that may be looked at before testing."""
        return self._weighted(rule, np.flatnonzero(self.fits))

    def certifying(self, rule: Rule) -> Sample:
        clean, corrupted, unknown = (
            np.flatnonzero(self.certifies & (self.kinds == kind)) for kind in Kind
        )
        rows = rule.traffic.draw(clean, corrupted, unknown, self.labels[clean], self.draw_seed)
        return Sample.unweighted(self._scores(rule, rows), self.wrong[rows])

    def _weighted(self, rule: Rule, rows: Integers) -> Sample:
        weights = rule.traffic.weights(self.kinds[rows], self.labels[rows])
        return Sample(self._scores(rule, rows), self.wrong[rows], weights)

    def _scores(self, rule: Rule, rows: Integers) -> Floats:
        columns = dict([("fused", self.fused), ("msp", self.msp), *self.own.items()])
        scores = columns[rule.score][rows].astype(np.float64)
        return np.where(rule.allows(self.predicted[rows]), scores, -np.inf)
