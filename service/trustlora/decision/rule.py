"""What a threshold has to achieve, and on which traffic."""

from dataclasses import dataclass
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

    def allows(self, predicted: Integers) -> Flags:
        """Whether each predicted class is one that may be accepted."""
        if self.accept_labels is None:
            return np.ones(len(predicted), bool)
        return np.isin(predicted, self.accept_labels)
