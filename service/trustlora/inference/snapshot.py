"""A snapshot of a plan: what it takes to decode, score and sign under it, with no torch."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

from trustlora.decision.decider import Decider
from trustlora.decision.table import Table
from trustlora.images.preprocess import Preprocessing
from trustlora.settings import Decoder


@dataclass(frozen=True)
class PlanSnapshot:
    """The facts of one `Plan` and its version that a request needs, in whichever process it is."""

    model: str
    version: int
    labels: Sequence[str]
    label_set: str
    preprocessing: Preprocessing
    decoder: Decoder
    least_subsampled_edge: int
    decider: Decider
    alpha: float
    mix: str
    calibrated_on: str
    scale: str
    promise: str
    reference: str
    max_risk: float | None
    keeps_images: bool
    has_shadow: bool

    def without_evidence(self) -> Self:
        """A copy for another process. It decides alike, but lacks the rows behind its threshold."""
        decider, table = copy(self.decider), self.decider.table
        decider.table, decider.audited = Table.empty(table.mix, table.scorer), None
        return replace(self, decider=decider)
