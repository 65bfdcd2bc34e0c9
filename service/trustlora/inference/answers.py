"""The fields of an answer, and of the reply that holds a request's answers."""

from dataclasses import dataclass, field
from typing import Literal

from trustlora.decision.decider import Reason
from trustlora.decision.thresholds import Calibration
from trustlora.errors import TrustLoraError
from trustlora.images.sample_range import ImageWarning
from trustlora.tenants.warning_names import WarningName


@dataclass(frozen=True)
class Candidate:
    """A label, and its softmax probability."""

    label: str
    probability: float


@dataclass(frozen=True)
class Trust:
    """An image's TRUST score, and the steps that it took."""

    score: float
    percentile: float | None
    """From 0 to 1, among calibration images mixed as `traffic` says. None with no reference."""
    steps: int


@dataclass(frozen=True)
class Verdict:
    """One image's label, accepted or rejected."""

    label: str
    decision: Literal["accept", "reject"]
    reason: Reason | None
    confidence: float
    score: float
    threshold: float | None
    top: list[Candidate]
    image_warning: ImageWarning | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Answer(Verdict):
    """One image's label, accepted or rejected, with the id by which feedback names it."""

    id: str
    audit: bool
    trust: Trust | None


@dataclass(frozen=True)
class Prediction:
    """The reply to one request: an answer or an error for each image, and what gave them."""

    tenant: str
    revision: int
    model: str
    version: int
    alpha: float
    mix: str
    calibration: Calibration
    calibrated_on: str
    warning: WarningName | None
    drift: bool
    results: list[Answer | TrustLoraError]
