"""The fields of an answer, and how those that follow from a request's arrays are built."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import numpy as np
from scipy.special import softmax

from trustlora.decision.arrays import Floats
from trustlora.decision.decider import Decisions, Reason
from trustlora.decision.thresholds import Calibration
from trustlora.errors import TrustLoraError
from trustlora.images.preprocess import Pixels
from trustlora.images.sample_range import ImageWarning
from trustlora.inference.decoder import Decoded, File
from trustlora.tenants.plan import Plan
from trustlora.tenants.standing import WarningName

_Result = TypeVar("_Result")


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


@dataclass(frozen=True)
class Classified:
    """What a plan makes of a request's files. Of those, n gave outputs, and the rest errors."""

    plan: Plan
    labels: Sequence[str]
    """The model's."""
    inputs: list[Decoded]
    """(n,)"""
    logits: Floats
    """(n, classes)"""
    features: Floats
    """(n, width)"""
    thumbnails: Pixels
    """(n, 8, 8, 3)"""
    decisions: Decisions
    errors: dict[int, TrustLoraError]
    """By the file's position in the request."""

    def verdicts(self, top_k: int, *, withheld_for: Reason | None = None) -> list[Verdict]:
        """A verdict for each of the n images. An alarm may be a reason to reject them all."""
        decided, usual, by_label = self.decisions, self.plan.threshold, self.plan.label_thresholds
        likeliest = np.argsort(-self.logits, axis=1, kind="stable")[:, :top_k]
        chances = np.take_along_axis(softmax(self.logits, axis=1), likeliest, 1)
        columns = decided.confidences, decided.scores, likeliest, chances
        verdicts = []
        for decoded, own_reason, confidence, score, classes, probabilities in zip(
            self.inputs, decided.reasons, *(column.tolist() for column in columns), strict=True
        ):
            reason = own_reason or withheld_for
            top = list(map(Candidate, (self.labels[number] for number in classes), probabilities))
            decision: Literal["accept", "reject"] = "reject" if reason else "accept"
            threshold = by_label.get(top[0].label, usual)
            facts = top[0].label, decision, reason, confidence, score, threshold, top
            verdicts.append(Verdict(*facts, image_warning=decoded.warning))
        return verdicts

    def answered(self, files: Sequence[File]) -> list[bytes]:
        """Of a request's files, the n that gave outputs."""
        kept = (file for place, file in enumerate(files) if place not in self.errors)
        return [file for file in kept if isinstance(file, bytes)]

    def with_errors(self, results: Sequence[_Result]) -> list[_Result | TrustLoraError]:
        """The n results, with each error put back in its file's position."""
        merged: list[_Result | TrustLoraError] = list(results)
        for position in sorted(self.errors):
            merged.insert(position, self.errors[position])
        return merged
