"""The service's replies and errors, as the client gives them."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict


class _Reply(BaseModel):
    # A newer service's fields are kept, as attributes.
    model_config = ConfigDict(extra="allow", frozen=True)


class Problem(_Reply):
    """An error as the service describes it: a `code` for programs and a `message` for people."""

    code: str
    message: str


class Failure(_Reply):
    """The result for one image or label that was refused, among others that were not."""

    error: Problem


class Candidate(_Reply):
    """One of an image's most probable labels."""

    label: str
    probability: float


class Trust(_Reply):
    """An image's TRUST score, which an answer has only if the request asked for it."""

    score: float
    percentile: float | None
    steps: int


class Answer(_Reply):
    """The result for one image: its label, and the decision to accept or reject that label.

    `id` identifies it to `feedback`. `audit` marks the random sample of answers that should be
    labelled. `image_warning`, such as `nearly_black`, doubts the scale that the image was read on.
    """

    id: str
    label: str
    decision: Literal["accept", "reject"]
    reason: str | None
    confidence: float
    score: float
    threshold: float | None
    audit: bool
    top: list[Candidate]
    trust: Trust | None
    image_warning: str | None = None

    @property
    def accepted(self) -> bool:
        return self.decision == "accept"


class Prediction(_Reply):
    """The reply to `predict`: the policy that answered, and a result for each image, in order."""

    tenant: str
    revision: int
    alpha: float
    mix: str
    calibration: str
    drift: bool
    results: list[Answer | Failure]
    # A service of an earlier release sends none of these.
    model: str | None = None
    version: int | None = None
    warning: str | None = None
    calibrated_on: str | None = None


class Recorded(_Reply):
    """The result for one label that the service took."""

    id: str
    tenant: str
    correct: bool
    audit: bool


class FeedbackReply(_Reply):
    """The reply to `feedback`: how many labels were recorded and refused, and each one's result."""

    recorded: int
    refused: int
    results: list[Recorded | Failure]


class Outlook(_Reply):
    """A tenant's standing, and the share that it is expected to accept, if that is known."""

    calibration: str
    expected_coverage: float | None
    warning: str | None


class Impact(_Reply):
    """What a write does to one tenant."""

    tenant: str
    before: Outlook | None
    after: Outlook | None


class Policy(_Reply):
    """A tenant's policy, with the threshold and the coverage that follow from it."""

    name: str
    revision: int
    alpha: float
    max_risk: float | None
    coverage: float | None
    threshold: float | None
    calibration: str
    expected_coverage: float
    coverage_basis: str | None = None
    warning: str | None = None
    model: str | None = None
    serving_version: int | None = None
    impact: list[Impact] = []
    """In the reply to a write."""


class Version(_Reply):
    """One version of a model."""

    version: int
    digest: str
    labels: list[str]
    created_at: datetime


class Model(_Reply):
    """A model: its versions, and the number of the live one."""

    name: str
    live: int
    versions: list[Version]


class Upload(_Reply):
    """The reply to `push`: the new version, and the model's live one."""

    name: str
    version: int
    live: int
    same_as: int | None


class Switch(_Reply):
    """The reply to `promote` and `rollback`. `hurt` names the tenants that lose by it."""

    name: str
    live: int
    previous: int
    impact: list[Impact]
    hurt: list[str]


class KeptPicture(_Reply):
    """A picture in the review queue. `id` is its prediction's."""

    id: str
    decision: Literal["accept", "reject"]
    reason: str | None
    audit: bool
    answer: str | None
    label: str | None
    reference: str | None


class Group(_Reply):
    """Rejected pictures that look alike."""

    ids: list[str]
    novelty: float
    nearest_label: str


class Label(_Reply):
    """What a person decided for one answer. `cursor` is the `after` that gives the later ones."""

    id: str | None
    reference: str | None
    position: int | None
    label: str | None
    correct: bool
    audit: bool
    cursor: str


class Certificate(_Reply):
    """The outcome of a version's test on one tenant's kept pictures."""

    tenant: str
    certified: bool
    summary: str
    expected_coverage: float | None


class Job(_Reply):
    """A job that improves a model, or certifies a version."""

    id: str
    model: str
    state: Literal["queued", "running", "done", "failed"]
    progress: float
    step: str | None
    version: int | None
    error: str | None
    notes: list[str]
    certificates: list[Certificate]

    @property
    def has_ended(self) -> bool:
        return self.state in ("done", "failed")


class ServiceError(Exception):
    """An error reply from the service. Failures of the network are httpx's own exceptions."""

    impact: tuple[Impact, ...] = ()
    """What a change that was refused as `not_certified` would have done."""
    hurt: tuple[str, ...] = ()
    """The tenants for whose sake it was refused."""

    def __init__(self, status: int, code: str, message: str, request_id: str | None) -> None:
        super().__init__(status, code, message, request_id)
        self.status, self.code, self.message, self.request_id = status, code, message, request_id

    def __str__(self) -> str:
        return f"{self.status} {self.code}: {self.message}"
