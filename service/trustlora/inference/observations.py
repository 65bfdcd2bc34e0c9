"""What a request tells the service's shared state of its answers, and what it hears back.

These cross between processes for every request, so they hold plain values that pickle quickly.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from trustlora.decision.arrays import Floats
from trustlora.decision.decider import Reason
from trustlora.decision.thresholds import Calibration
from trustlora.feedback.prediction_ids import PredictionRecord
from trustlora.images.preprocess import Pixels
from trustlora.tenants.warning_names import WarningName


class Observation(NamedTuple):
    """The decisions on n images, of one or more requests under one plan."""

    fingerprints: list[int]
    thumbnails: bytes
    """(n, 8, 8, 3)"""
    scores: list[float]
    labels: list[int]
    reasons: list[Reason | None]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(
            [own for part in parts for own in part.fingerprints],
            b"".join(part.thumbnails for part in parts),
            [own for part in parts for own in part.scores],
            [own for part in parts for own in part.labels],
            [own for part in parts for own in part.reasons],
        )


class Assessment(NamedTuple):
    """The tenant's `Standing` once an observation is counted, and each of its n images' draw."""

    calibration: Calibration
    warning: WarningName | None
    drift: bool
    withholds_for: Literal["broken", "drift"] | None
    pictures: list[int]
    audits: list[tuple[int, ...] | None]
    """The `AuditPlace` of each answer that is audited."""

    def part(self, start: int, size: int) -> "Assessment":
        rows = slice(start, start + size)
        return Assessment(*self[:4], self.pictures[rows], self.audits[rows])


class AnsweredImage(NamedTuple):
    """An answer with its file, as review and a shadow take it."""

    record: PredictionRecord
    id: str
    reason: Reason | None
    file: bytes
    thumbnail: Pixels
    features: Floats
