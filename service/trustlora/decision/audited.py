"""A tenant's audited labels, which set its threshold in place of a table's images."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trustlora.decision import certify
from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.decision.curve import Sample
from trustlora.decision.rule import Rule

FEWEST_LABELS = 100
FEWEST_FOR_CONFIDENCE = 10
_FIRST_TRY_SHARE = 0.7
_ONE_GUIDE_IN = 5


def failure_chance(earlier_tries: int) -> float:
    """The significance level for one more attempt to certify on the same labels.

    Each attempt gets less, so that all of them together spend at most 5%.
    """
    if not earlier_tries:
        return certify.FAILURE_CHANCE * _FIRST_TRY_SHARE
    return certify.FAILURE_CHANCE * (1 - _FIRST_TRY_SHARE) / (earlier_tries * (earlier_tries + 1))


@dataclass(frozen=True, eq=False)
class AuditedLabels:
    """A random sample of a tenant's answers, judged by people. Each array is `(n,)`."""

    scale: str
    """Identifies the mix and score that the labels were gathered under."""
    scores: Floats
    predicted: Integers
    wrong: Flags
    failure_chance: float
    since: float = 0
    """When the oldest of the answers was given. It is 0 where a release did not record that."""
    mostly_since: float = 0
    """The time after which nine in ten of them were given."""
    unscored: int = 0
    """More pictures of the sample, which were erased before they could be scored."""
    is_tight: bool = False
    """Whether the threshold stops at the lowest score that it accepts here, though a more lenient
    one is proved too. A version that accepted everything would never show its next new class."""

    def __len__(self) -> int:
        return len(self.scores)

    @cached_property
    def digest(self) -> str:
        """Identifies the answers, whatever their labels are corrected to."""
        return hashlib.sha256(self.scores.astype(np.float64).tobytes()).hexdigest()[:12]

    @property
    def can_fit_confidence(self) -> bool:
        """Whether it has enough errors, and enough right answers, for a fit that is not flat."""
        return min(self.wrong.sum(), (~self.wrong).sum()) >= FEWEST_FOR_CONFIDENCE

    def sample(self, rule: Rule) -> Sample:
        scores = np.where(rule.allows(self.predicted), self.scores, -np.inf)
        return Sample.unweighted(scores, self.wrong)

    def at_worst(self, sample: Sample, rule: Rule) -> Sample:
        """A sample with the unscored pictures added, each doing the most harm to a rule."""
        scores = np.full(self.unscored, -np.inf if rule.name == "coverage" else np.inf)
        wrong = np.ones(self.unscored, bool)
        return Sample.unweighted(np.append(sample.scores, scores), np.append(sample.wrong, wrong))

    def guide_and_rest(self, rule: Rule) -> tuple[Sample, Sample]:
        """Splits the labels into those that choose the thresholds to test, and those that test
        them.

        This is for a model with no table to choose by. A label that guides cannot also certify.
        """
        whole, guides = self.sample(rule), np.arange(len(self)) % _ONE_GUIDE_IN == 0
        guide, rest = (
            Sample.unweighted(whole.scores[rows], whole.wrong[rows]) for rows in (guides, ~guides)
        )
        return guide, rest
