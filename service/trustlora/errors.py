"""Errors that a user can act on. Each message names the cause and, where there is one, the cure."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any


class TrustLoraError(Exception):
    """An error that is safe to show. Any other exception is a defect: logged, and never shown."""

    code = "error"
    details: Mapping[str, Any] = {}
    """More fields for the reply, beside the error itself."""


class InvalidInput(TrustLoraError):
    """Input that cannot be used as it is."""

    code = "invalid_input"


class InvalidImage(InvalidInput):
    """A file that is no readable image."""

    code = "invalid_image"


class InvalidAdapter(InvalidInput):
    """An adapter that is damaged, or does not fit the model."""

    code = "invalid_adapter"


class InvalidModel(InvalidInput):
    """A model folder or backbone that cannot be loaded."""

    code = "invalid_model"


class InvalidPolicy(InvalidInput):
    """A policy that is malformed, or names what the model lacks."""

    code = "invalid_policy"


class Uncertifiable(InvalidPolicy):
    """A rule that the calibration images or labels cannot certify."""

    code = "uncertifiable"


class TooFewLabels(InvalidInput):
    """A recalibration that needs more labels first."""

    code = "too_few_labels"


class InvalidId(InvalidInput):
    """A prediction id that this service did not issue."""

    code = "invalid_id"


class ForeignId(InvalidId):
    """Another tenant's prediction id."""

    code = "foreign_id"


class StaleId(InvalidId):
    """A prediction id whose tenant is gone, or whose model the database has never seen."""

    code = "stale_id"


class UnknownLabel(InvalidInput):
    """A label that the model does not have."""

    code = "unknown_label"


class TooLarge(TrustLoraError):
    """Input over a limit on its size."""

    code = "too_large"


class Unauthorized(TrustLoraError):
    """A key that is missing, wrong or revoked."""

    code = "unauthorized"


class Forbidden(TrustLoraError):
    """A request that its caller may not make."""

    code = "forbidden"


class NotFound(TrustLoraError):
    """A name that nothing has."""

    code = "not_found"


class Conflict(TrustLoraError):
    """A change that the present state does not allow."""

    code = "conflict"


class AlreadyLabelled(Conflict):
    """A reviewer's label for a kept picture that someone else has labelled."""

    code = "already_labelled"


class StaleRevision(TrustLoraError):
    """A change that expected another revision."""

    code = "stale_revision"


class Overloaded(TrustLoraError):
    """A request that there is no room for now. It may be sent again after `retry_after` seconds."""

    code = "overloaded"

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RateLimited(Overloaded):
    """A request over its tenant's rate limit."""

    code = "rate_limited"


class MissingBody(TrustLoraError):
    """A request that delivered less of its body than it declared."""

    code = "missing_body"


class SlowBody(TrustLoraError):
    """A body that stalled, or did not come by the deadline."""

    code = "slow_body"


class DeadlineExceeded(TrustLoraError):
    """An answer that was not ready by the deadline."""

    code = "deadline_exceeded"


class Unavailable(TrustLoraError):
    """A failure of the database or the device, or a service that is stopping."""

    code = "unavailable"


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes, as file names may hold, escaped."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def some(names: Sequence[str], most: int = 10) -> str:
    """The first few names, joined for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:80] for name in names[:most]) + rest


def describe(problems: Iterable[Mapping[str, Any]]) -> str:
    """pydantic's list of validation errors as one line."""
    lines = []
    for problem in islice(problems, 5):
        place = ".".join(str(part)[:80] for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if problem["type"] == "extra_forbidden":
            message = "No such field"
        lines.append(f"{place}: {message}" if place else message)
    return "; ".join(lines) + "."
