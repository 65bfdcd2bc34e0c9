"""A client of the service, sync and async. It needs only httpx and pydantic."""

import asyncio
import os
import random
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import IO, Any, Generic, Literal, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ConfigDict

from trustlora.model.archive import pack

__all__ = [
    "Answer",
    "AsyncClient",
    "Candidate",
    "Client",
    "Failure",
    "FeedbackReply",
    "Policy",
    "Prediction",
    "Problem",
    "Recorded",
    "ServiceError",
    "Trust",
]

_Image = bytes | str | os.PathLike[str]
_Http = TypeVar("_Http", httpx.Client, httpx.AsyncClient)
_LONGEST_WAIT = 60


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
    labelled.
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


class _BaseClient(Generic[_Http]):
    _kind: type[_Http]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        key: str | None = None,
        tenant: str | None = None,
        timeout: float = 60,
        retries: int = 5,
    ) -> None:
        self._http: _Http = self._kind(base_url=url, headers=_headers(key, tenant), timeout=timeout)
        self._tenant = tenant
        self._retries = retries


class Client(_BaseClient[httpx.Client]):
    """A synchronous client of the service, which can be used as a context manager.

    `tenant` names the tenant to act for with the admin key. A 429 is retried `retries` times, after
    its Retry-After.
    """

    _kind = httpx.Client

    def predict(
        self, *images: _Image, alpha: float | None = None, top_k: int = 1, trust: bool = False
    ) -> Prediction:
        """Classifies the images in one request. Each is a file's bytes, or its path."""
        content = _prediction(images, alpha, top_k, trust)
        return Prediction(**self._call("POST", "v1/predict", **content))

    def feedback(self, labels: Mapping[str, str | None]) -> FeedbackReply:
        """Sends the true label for each answer's id, or None for none of the classes."""
        return FeedbackReply(**self._call("POST", "v1/feedback", json=_items(labels)))

    def policy(self) -> Policy:
        """The tenant's present policy."""
        return Policy(**self._call("GET", self._policy_path()))

    def update_policy(
        self, *, dry_run: bool = False, wait: Literal["certified"] | None = None, **changes: Any
    ) -> Policy:
        """Changes some fields. With `wait`, it does so only once the result is certified."""
        return Policy(**self._call("PATCH", self._policy_path(), **_write(changes, dry_run, wait)))

    def end_alarm(self) -> Policy:
        """Sets aside the evidence behind the tenant's `warning`."""
        return Policy(**self._call("DELETE", f"{self._policy_path()}/alarm"))

    def models(self) -> list[Model]:
        """Every model. Like the four methods below, it needs the admin key."""
        return [Model(**fields) for fields in self._call("GET", "v1/models")["models"]]

    def push(self, folder: str | os.PathLike[str], name: str = "default") -> Upload:
        """Uploads a model folder, or a zip of one, as the model's next version."""
        with _archive(Path(folder)) as file:
            return Upload(**self._call("PUT", _model_path(name), **_upload(file, _Body(file))))

    def compare(self, name: str, version: int, tenant: str | None = None) -> dict[str, Any]:
        """A version beside the one that serves a tenant, on the pictures that both have seen."""
        query = {"version": version, "tenant": tenant or self._tenant or "default"}
        return self._call("GET", f"{_model_path(name)}/compare", params=query)

    def promote(
        self, name: str, version: int, *, force: bool = False, dry_run: bool = False
    ) -> Switch:
        """Makes a version live. Without `force` it is refused if it would hurt a tenant."""
        content = _switch({"version": version, "force": force}, dry_run)
        return Switch(**self._call("POST", f"{_model_path(name)}/promote", **content))

    def rollback(self, name: str, *, dry_run: bool = False) -> Switch:
        """Makes the version that was live before live again."""
        return Switch(**self._call("POST", f"{_model_path(name)}/rollback", **_switch({}, dry_run)))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _policy_path(self) -> str:
        self._tenant = self._tenant or self._call("GET", "v1/whoami")["tenant"] or "default"
        return _path_of(self._tenant)

    def _call(self, method: str, path: str, **content: Any) -> dict[str, Any]:
        response = self._http.request(method, path, **content)
        for attempt in range(self._retries):
            if response.status_code != 429:
                break
            time.sleep(_pause(response, attempt))
            response = self._http.request(method, path, **content)
        return _fields(response)


class AsyncClient(_BaseClient[httpx.AsyncClient]):
    """An asyncio client of the service, with the arguments and methods of `Client`."""

    _kind = httpx.AsyncClient

    async def predict(
        self, *images: _Image, alpha: float | None = None, top_k: int = 1, trust: bool = False
    ) -> Prediction:
        content = await asyncio.to_thread(_prediction, images, alpha, top_k, trust)
        return Prediction(**await self._call("POST", "v1/predict", **content))

    async def feedback(self, labels: Mapping[str, str | None]) -> FeedbackReply:
        return FeedbackReply(**await self._call("POST", "v1/feedback", json=_items(labels)))

    async def policy(self) -> Policy:
        return Policy(**await self._call("GET", await self._policy_path()))

    async def update_policy(
        self, *, dry_run: bool = False, wait: Literal["certified"] | None = None, **changes: Any
    ) -> Policy:
        content = _write(changes, dry_run, wait)
        return Policy(**await self._call("PATCH", await self._policy_path(), **content))

    async def end_alarm(self) -> Policy:
        return Policy(**await self._call("DELETE", f"{await self._policy_path()}/alarm"))

    async def models(self) -> list[Model]:
        return [Model(**fields) for fields in (await self._call("GET", "v1/models"))["models"]]

    async def push(self, folder: str | os.PathLike[str], name: str = "default") -> Upload:
        with await asyncio.to_thread(_archive, Path(folder)) as file:
            content = _upload(file, _AsyncBody(file))
            return Upload(**await self._call("PUT", _model_path(name), **content))

    async def compare(self, name: str, version: int, tenant: str | None = None) -> dict[str, Any]:
        query = {"version": version, "tenant": tenant or self._tenant or "default"}
        return await self._call("GET", f"{_model_path(name)}/compare", params=query)

    async def promote(
        self, name: str, version: int, *, force: bool = False, dry_run: bool = False
    ) -> Switch:
        content = _switch({"version": version, "force": force}, dry_run)
        return Switch(**await self._call("POST", f"{_model_path(name)}/promote", **content))

    async def rollback(self, name: str, *, dry_run: bool = False) -> Switch:
        content = _switch({}, dry_run)
        return Switch(**await self._call("POST", f"{_model_path(name)}/rollback", **content))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _policy_path(self) -> str:
        self._tenant = self._tenant or (await self._call("GET", "v1/whoami"))["tenant"] or "default"
        return _path_of(self._tenant)

    async def _call(self, method: str, path: str, **content: Any) -> dict[str, Any]:
        response = await self._http.request(method, path, **content)
        for attempt in range(self._retries):
            if response.status_code != 429:
                break
            await asyncio.sleep(_pause(response, attempt))
            response = await self._http.request(method, path, **content)
        return _fields(response)


def _headers(key: str | None, tenant: str | None) -> dict[bytes, bytes]:
    named = {b"Authorization": key and f"Bearer {key.strip()}", b"X-Tenant": tenant}
    return {name: value.encode() for name, value in named.items() if value}


def _path_of(tenant: str) -> str:
    return f"v1/tenants/{quote(tenant, safe='')}"


def _model_path(name: str) -> str:
    return f"v1/models/{quote(name, safe='')}"


def _archive(path: Path) -> IO[bytes]:
    if path.is_file():
        return path.open("rb")
    with ExitStack() as on_failure:
        pack(path, file := on_failure.enter_context(tempfile.TemporaryFile()))
        on_failure.pop_all()
    return file


class _Body:
    """A file as a request's body. It starts afresh at each retry."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(1 << 20), b"")


class _AsyncBody:
    """As `_Body`. httpx tells the two apart by the way in which they iterate."""

    def __init__(self, file: IO[bytes]) -> None:
        self._body = _Body(file)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = iter(self._body)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            yield chunk


def _upload(file: IO[bytes], body: _Body | _AsyncBody) -> dict[str, Any]:
    headers = {"Content-Type": "application/zip", "Content-Length": str(file.seek(0, os.SEEK_END))}
    return {"content": body, "headers": headers, "timeout": None}


def _switch(fields: Mapping[str, Any], dry_run: bool) -> dict[str, Any]:
    # Loading and tables can take minutes, and the service has a deadline of its own.
    return _write(fields, dry_run, None) | {"timeout": None}


def _prediction(
    images: tuple[_Image, ...], alpha: float | None, top_k: int, trust: bool
) -> dict[str, Any]:
    files = [image if isinstance(image, bytes) else Path(image).read_bytes() for image in images]
    query = {"alpha": alpha, "top_k": None if top_k == 1 else top_k, "trust": trust or None}
    return {
        "files": [("file", ("image", file)) for file in files],
        "params": {name: value for name, value in query.items() if value is not None},
    }


def _write(changes: Mapping[str, Any], dry_run: bool, wait: str | None) -> dict[str, Any]:
    asked = {"dry_run": dry_run, "wait": wait}
    content = {"json": changes, "params": {name: value for name, value in asked.items() if value}}
    # Tables can take minutes, and the service has a deadline of its own.
    return content | ({"timeout": None} if wait else {})


def _items(labels: Mapping[str, str | None]) -> dict[str, Any]:
    return {"items": [{"id": answer, "label": label} for answer, label in labels.items()]}


def _pause(response: httpx.Response, attempt: int) -> float:
    """The seconds to wait before a retry.

    A random part grows with each attempt, so that refused callers do not all come back at once.
    """
    asked = response.headers.get("retry-after", "")
    least = int(asked) if asked.isdecimal() else 1
    return min(least + random.uniform(0, 0.25 * 2 ** min(attempt, 8)), _LONGEST_WAIT)


def _fields(response: httpx.Response) -> dict[str, Any]:
    if response.is_success:
        return response.json()
    try:
        failure = Failure.model_validate_json(response.content)
    except ValueError:  # A proxy's page, say.
        message = response.text[:200] or response.reason_phrase
        failure = Failure(error=Problem(code="http_error", message=message))
    problem, request_id = failure.error, response.headers.get("x-request-id")
    error = ServiceError(response.status_code, problem.code, problem.message, request_id)
    error.impact = tuple(map(Impact.model_validate, getattr(failure, "impact", ())))
    error.hurt = tuple(getattr(failure, "hurt", ()))
    raise error
