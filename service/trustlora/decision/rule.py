"""What a threshold has to achieve, and on which traffic."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from trustlora.decision.arrays import Flags, Integers
from trustlora.decision.scores import ScoreName
from trustlora.decision.traffic import Traffic

RuleName = Literal["max_risk", "coverage", "threshold"]


@dataclass(frozen=True)
class Rule:
    """The part of a policy that sets its threshold: a target, a score and the expected traffic.

    `name` says what `value` is: the largest risk, the least coverage or the lowest confidence.
    """

    name: RuleName
    value: float
    score: ScoreName
    traffic: Traffic
    allow_estimate: bool = False
    accept_labels: tuple[int, ...] | None = None
    label_risks: tuple[tuple[int, float], ...] = ()
    """(class, the largest risk among the accepted answers that name it)."""

    def allows(self, predicted: Integers) -> Flags:
        """Whether each predicted class is one that may be accepted."""
        if self.accept_labels is None:
            return np.ones(len(predicted), bool)
        return np.isin(predicted, self.accept_labels)

    def parts(self, classes: int) -> tuple[dict[int, "Rule"], "Rule | None"]:
        """A rule for each class of `label_risks`, and one for any other classes together.

        They divide the answers among them, and none has a larger budget than the whole. So where
        each is kept, the whole is too.
        """

        def part(labels: tuple[int, ...], risk: float) -> Rule:
            return replace(self, value=risk, accept_labels=labels, label_risks=())

        named = {label: part((label,), risk) for label, risk in self.label_risks}
        others = tuple(n for n in self.accept_labels or range(classes) if n not in named)
        return named, part(others, self.value) if others else None
