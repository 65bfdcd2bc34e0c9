"""Builds requests and reads replies, for the sync and the async client alike."""

import asyncio
import os
import random
import ssl
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import httpx

from trustlora.client.replies import Failure, Impact, Problem, ServiceError
from trustlora.model.archive import pack

Image = bytes | str | os.PathLike[str]
_LONGEST_WAIT = 60
_CUT_OFF = httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError


def headers(key: str | None, tenant: str | None) -> dict[bytes, bytes]:
    named = {b"Authorization": key and f"Bearer {key.strip()}", b"X-Tenant": tenant}
    return {name: value.encode() for name, value in named.items() if value}


def verification(verify: ssl.SSLContext | str | os.PathLike[str] | bool) -> ssl.SSLContext | bool:
    if isinstance(verify, str | os.PathLike):
        return ssl.create_default_context(cafile=verify)
    return verify


def path_of(tenant: str) -> str:
    return f"v1/tenants/{quote(tenant, safe='')}"


def model_path(name: str) -> str:
    return f"v1/models/{quote(name, safe='')}"


def picture_path(id: str) -> str:
    return f"v1/review/{quote(id, safe='')}"


def job_path(id: str) -> str:
    return f"v1/jobs/{quote(id, safe='')}"


def archive(path: Path) -> IO[bytes]:
    if path.is_file():
        return path.open("rb")
    with ExitStack() as on_failure:
        pack(path, file := on_failure.enter_context(tempfile.TemporaryFile()))
        on_failure.pop_all()
    return file


class Body:
    """A file as a request's body. It starts afresh at each retry."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(1 << 20), b"")


class AsyncBody:
    """As `Body`. httpx tells the two apart by the way in which they iterate."""

    def __init__(self, file: IO[bytes]) -> None:
        self._body = Body(file)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = iter(self._body)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            yield chunk


def upload(file: IO[bytes], body: Body | AsyncBody) -> dict[str, Any]:
    facts = {"Content-Type": "application/zip", "Content-Length": str(file.seek(0, os.SEEK_END))}
    return {"content": body, "headers": facts, "timeout": None}


def switch(fields: Mapping[str, Any], dry_run: bool) -> dict[str, Any]:
    # Loading and tables can take minutes, and the service has a deadline of its own.
    return write(fields, dry_run, None) | {"timeout": None}


def prediction(
    images: tuple[Image, ...], alpha: float | None, top_k: int, trust: bool, reference: str | None
) -> dict[str, Any]:
    files = [image if isinstance(image, bytes) else Path(image).read_bytes() for image in images]
    query = {"alpha": alpha, "top_k": None if top_k == 1 else top_k, "trust": trust or None}
    return {
        "files": [("file", ("image", file)) for file in files],
        "params": given(**query),
        "headers": {b"X-Reference": reference.encode()} if reference else {},
    }


def write(changes: Mapping[str, Any], dry_run: bool, wait: str | None) -> dict[str, Any]:
    asked = {"dry_run": dry_run, "wait": wait}
    content = {"json": changes, "params": {name: value for name, value in asked.items() if value}}
    # Tables can take minutes, and the service has a deadline of its own.
    return content | ({"timeout": None} if wait else {})


def items(labels: Mapping[str, str | None], new_classes: bool) -> dict[str, Any]:
    field = "new_class" if new_classes else "label"
    return {"items": [{"id": id, "label": None, field: label} for id, label in labels.items()]}


def given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def pause(response: httpx.Response, attempt: int) -> float:
    """The seconds to wait before a retry.

    A random part grows with each attempt, so that refused callers do not all come back at once.
    """
    asked = response.headers.get("retry-after", "")
    least = int(asked) if asked.isdecimal() else 1
    return min(least + random.uniform(0, 0.25 * 2 ** min(attempt, 8)), _LONGEST_WAIT)


def pause_after_failure(error: httpx.TransportError, attempt: int) -> float | None:
    """The seconds to wait before a retry, or None where one would be unsafe or futile."""
    if isinstance(error, httpx.ConnectError):  # Nothing has been sent.
        may_retry = tls_failure(error) is None
    else:
        may_retry = isinstance(error, _CUT_OFF) and _is_repeatable(error.request)
    return random.uniform(0.5, 1) * 0.05 * 2 ** min(attempt, 8) if may_retry else None


def _is_repeatable(request: httpx.Request) -> bool:
    """Whether a request that may have been served can be sent again.

    No change to a policy or a model can, since it might undo another caller's in between.
    """
    return (
        request.method == "GET"
        or request.url.path.endswith(("/v1/predict", "/v1/feedback"))
        or request.url.params.get("dry_run") == "true"
    )


def tls_failure(error: BaseException | None) -> ssl.SSLError | None:
    """The refusal by TLS behind an error, if there is one. httpx reports it as any other."""
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    return error if isinstance(error, ssl.SSLError) else None


def check(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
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
