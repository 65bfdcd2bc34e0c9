"""One mix's scores on held-out images: all that it takes to turn a rule into a threshold."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.decision.curve import Sample
from trustlora.decision.rule import Rule
from trustlora.decision.scorer import Scorer
from trustlora.decision.scores import SCORE_NAMES, ScoreName
from trustlora.decision.traffic import Kind
from trustlora.decision.trust import TrustReference


@dataclass(frozen=True, eq=False)
class Table:
    """A calibration table: the labels, answers and scores of the held-out images under one mix.

    Each array is `(n,)`, with a row per image. The k-th corrupted row is a copy of the k-th clean
    one.
    """

    mix: str
    coefficients: dict[str, float]
    real_unknowns: bool
    """Whether its unknowns are real. Those like the ones trained on are too easy to certify."""
    draw_seed: int
    """The seed of the certifying sample. It is stored, since drawing until a certificate appears
    would void it. It differs between sets of images: one seed for all would give every model the
    same lucky or unlucky share of unknowns.
    """
    scorer: Scorer
    kinds: Integers
    certifies: Flags
    labels: Integers
    """The true classes, with -1 for an unknown one."""
    predicted: Integers
    scores: Mapping[ScoreName, Floats]
    """A column for each score that the model had when the table was made."""
    fits: Flags
    """The images that fitted the scorer. Those that do neither share a group with one that
    certifies, so they are no new evidence and must not be looked at beforehand."""
    unseen: bool = True
    """False if the network may have been trained on these images."""
    trust: TrustReference | None = None
    is_small: bool = False
    """Whether so few of its images fit that they cannot guide a test."""
    has_left_out: bool = False
    """Whether its unknowns are known images, scored as if the model lacked their class."""
    is_int8: bool = False
    """Whether the network ran in int8 for it, and not in floating point."""
    int8: "Table | None" = None
    """Its twin, the same table in int8, where its file holds that too."""

    @classmethod
    def empty(cls, mix: str, scorer: Scorer) -> "Table":
        """A table with no rows, for a model that was made from its classes' names alone."""
        numbers, flags = np.zeros(0, np.int64), np.zeros(0, bool)
        scores = dict.fromkeys(scorer.names, np.zeros(0, np.float32))
        return cls(mix, {}, False, 0, scorer, numbers, flags, numbers, numbers, scores, flags)

    def as_int8(self, predicted: Integers, scores: Mapping[ScoreName, Floats]) -> "Table":
        """This table with int8's answers and scores."""
        return replace(self, predicted=predicted, scores=scores, is_int8=True, int8=None)

    @cached_property
    def int8_key(self) -> str:
        """The name that its twin in int8 is stored under: its mix, a plus sign, and a digest.

        Two folders can have different tables of one mix on the same images, hence the digest.
        """
        columns = (self.scores[name].astype(np.float32) for name in sorted(self.scores))
        return f"{self.mix}+int8-{hashlib.sha256(b''.join(map(bytes, columns))).hexdigest()[:12]}"

    @property
    def is_empty(self) -> bool:
        return not len(self.kinds)

    @property
    def classes(self) -> int:
        return len(self.scorer.means)

    @property
    def wrong(self) -> Flags:
        return self.predicted != self.labels

    def everything(self, rule: Rule) -> Sample:
        """All the rows, weighted to the rule's traffic. For estimates, never for certificates."""
        return self._weighted(rule, np.arange(len(self.kinds)))

    def guide(self, rule: Rule) -> Sample:
        """The rows that may be looked at before testing, weighted to the rule's traffic."""
        return self._weighted(rule, np.flatnonzero(self.fits))

    def certifying(self, rule: Rule) -> Sample:
        """An independent sample of the rule's traffic, from the rows that are kept to certify."""
        clean, corrupted, unknown = (
            np.flatnonzero(self.certifies & (self.kinds == kind)) for kind in Kind
        )
        rows = rule.traffic.draw(clean, corrupted, unknown, self.labels[clean], self.draw_seed)
        return Sample.unweighted(self._scores(rule, rows), self.wrong[rows])

    def _weighted(self, rule: Rule, rows: Integers) -> Sample:
        weights = rule.traffic.weights(self.kinds[rows], self.labels[rows])
        return Sample(self._scores(rule, rows), self.wrong[rows], weights)

    def _scores(self, rule: Rule, rows: Integers) -> Floats:
        scores = self.scores[rule.score][rows].astype(np.float64)
        return np.where(rule.allows(self.predicted[rows]), scores, -np.inf)


def shared_scores(tables: Collection[Table]) -> list[ScoreName]:
    """The scores that all of these tables have a column for."""
    return [name for name in SCORE_NAMES if all(name in table.scores for table in tables)]
