"""The response rate: whether people labelled accepted and rejected audited answers evenly.

Each audited answer's id carries running counts of those given so far. The ids that come back
therefore tell how many did not, with nothing stored when predicting.
"""

import secrets
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import hypergeom

from trustlora.feedback.label_store import Labels


class AuditPlace(NamedTuple):
    """An audited answer's series, and that series' counts up to and with this answer."""

    series: int
    accepted_so_far: int
    rejected_so_far: int


NO_SERIES = AuditPlace(0, 0, 0)


class AuditCounter:
    """Counts one process's audited answers for one tenant, on one scale."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._number = 1 + secrets.randbelow(2**63 - 1)
        self._accepted = self._rejected = 0

    def count(self, *, accepted: bool) -> AuditPlace:
        if max(self._accepted, self._rejected) == 2**31 - 1:  # What an id and a column hold.
            self._start()
        self._accepted += accepted
        self._rejected += not accepted
        return AuditPlace(self._number, self._accepted, self._rejected)


@dataclass(frozen=True)
class ResponseRate:
    """How many audited answers there were from the first labelled one to the last, and how many
    of those have a label.
    """

    accepted: int
    accepted_labelled: int
    rejected: int
    rejected_labelled: int

    @classmethod
    def of(cls, labels: Labels) -> "ResponseRate":
        accepted = rejected = 0
        for series in np.unique(labels.series):
            own = labels.series == series
            is_accepted = labels.accepted[own]
            ups, downs = labels.accepted_so_far[own], labels.rejected_so_far[own]
            accepted += int(ups.max() - (ups - is_accepted).min())
            rejected += int(downs.max() - (downs - ~is_accepted).min())
        labelled = int(labels.accepted.sum())
        return cls(accepted, labelled, rejected, len(labels) - labelled)

    @property
    def lacks_rejected(self) -> bool:
        """Whether rejected answers lack labels, which makes a lenient threshold look safe."""
        labelled = self.accepted_labelled + self.rejected_labelled
        everything = self.accepted + self.rejected
        return hypergeom.cdf(
            self.rejected_labelled, everything, self.rejected, labelled
        ) < 0.01 and (self.rejected_labelled < 0.97 * self.rejected * labelled / everything)
