"""Errors that a user can act on. Each message names the cause and, where there is one, the cure."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any


class TrustLoraError(Exception):
    """Safe to show to the caller. Any other exception is a defect: it is logged, never shown."""

    code = "error"


class InvalidInput(TrustLoraError):
    code = "invalid_input"


class InvalidImage(InvalidInput):
    code = "invalid_image"


class InvalidAdapter(InvalidInput):
    code = "invalid_adapter"


class InvalidModel(InvalidInput):
    code = "invalid_model"


class InvalidPolicy(InvalidInput):
    code = "invalid_policy"


class Uncertifiable(InvalidPolicy):
    code = "uncertifiable"


class TooFewLabels(InvalidInput):
    code = "too_few_labels"


class InvalidId(InvalidInput):
    code = "invalid_id"


class ForeignId(InvalidId):
    code = "foreign_id"


class StaleId(InvalidId):
    code = "stale_id"


class UnknownLabel(InvalidInput):
    code = "unknown_label"


class TooLarge(TrustLoraError):
    code = "too_large"


class Unauthorized(TrustLoraError):
    code = "unauthorized"


class Forbidden(TrustLoraError):
    code = "forbidden"


class NotFound(TrustLoraError):
    code = "not_found"


class Conflict(TrustLoraError):
    code = "conflict"


class StaleRevision(TrustLoraError):
    code = "stale_revision"


class Overloaded(TrustLoraError):
    code = "overloaded"

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RateLimited(Overloaded):
    code = "rate_limited"


class MissingBody(TrustLoraError):
    code = "missing_body"


class SlowBody(TrustLoraError):
    code = "slow_body"


class DeadlineExceeded(TrustLoraError):
    code = "deadline_exceeded"


class Unavailable(TrustLoraError):
    code = "unavailable"


def some(names: Sequence[str], most: int = 10) -> str:
    """The first few, for a message."""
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
