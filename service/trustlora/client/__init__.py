"""A client of the service, sync and async. It needs only httpx and pydantic."""

import asyncio
import itertools
import os
import ssl
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar

import httpx

from trustlora.client import messages
from trustlora.client.messages import Image
from trustlora.client.replies import (
    Answer,
    Candidate,
    Failure,
    FeedbackReply,
    Group,
    Job,
    KeptPicture,
    Label,
    Model,
    Policy,
    Prediction,
    Problem,
    Recorded,
    ServiceError,
    Switch,
    Trust,
    Upload,
)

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

_Http = TypeVar("_Http", httpx.Client, httpx.AsyncClient)
_JOB_SECONDS = 0.5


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
        verify: ssl.SSLContext | str | os.PathLike[str] | bool = True,
    ) -> None:
        self._http: _Http = self._kind(
            base_url=url,
            headers=messages.headers(key, tenant),
            timeout=timeout,
            verify=messages.verification(verify),
        )
        self._tenant = tenant
        self._retries = retries


class Client(_BaseClient[httpx.Client]):
    """A synchronous client of the service, which can be used as a context manager.

    `tenant` names the tenant to act for with the admin key. A request is retried up to `retries`
    times: after a 429, a failure to connect, or a lost connection where repeating it is safe.
    `verify` may be a PEM file of the certificates to trust.
    """

    _kind = httpx.Client

    def predict(
        self,
        *images: Image,
        alpha: float | None = None,
        top_k: int = 1,
        trust: bool = False,
        reference: str | None = None,
    ) -> Prediction:
        """Classifies the images in one request. Each is a file's bytes, or its path.

        `reference` is your own name for the request, which comes back with its `labels`.
        """
        content = messages.prediction(images, alpha, top_k, trust, reference)
        return Prediction(**self._call("POST", "v1/predict", **content))

    def feedback(
        self, labels: Mapping[str, str | None], *, new_classes: bool = False
    ) -> FeedbackReply:
        """Sends the true label for each answer's id, or None for none of the classes.

        With `new_classes`, a label that the model lacks names a new class, and is no error.
        """
        return FeedbackReply(
            **self._call("POST", "v1/feedback", json=messages.items(labels, new_classes))
        )

    def policy(self) -> Policy:
        """The tenant's present policy."""
        return Policy(**self._call("GET", self._policy_path()))

    def update_policy(
        self, *, dry_run: bool = False, wait: Literal["certified"] | None = None, **changes: Any
    ) -> Policy:
        """Changes some fields. With `wait`, it does so only once the result is certified."""
        return Policy(
            **self._call("PATCH", self._policy_path(), **messages.write(changes, dry_run, wait))
        )

    def create_tenant(self, **policy: Any) -> Policy:
        """Creates the client's tenant, with the admin key, or replaces its policy."""
        return Policy(**self._call("PUT", self._policy_path(), json=policy))

    def end_alarm(self) -> Policy:
        """Sets aside the evidence behind the tenant's `warning`."""
        return Policy(**self._call("DELETE", f"{self._policy_path()}/alarm"))

    def models(self) -> list[Model]:
        """Every model. Like the four methods below, it needs the admin key."""
        return [Model(**fields) for fields in self._call("GET", "v1/models")["models"]]

    def push(self, folder: str | os.PathLike[str], name: str = "default") -> Upload:
        """Uploads a model folder, or a zip of one, as the model's next version."""
        with messages.archive(Path(folder)) as file:
            return Upload(
                **self._call(
                    "PUT", messages.model_path(name), **messages.upload(file, messages.Body(file))
                )
            )

    def compare(self, name: str, version: int, tenant: str | None = None) -> dict[str, Any]:
        """A version beside the one that serves a tenant, on the pictures that both have seen."""
        query = {"version": version, "tenant": tenant or self._tenant or "default"}
        return self._call("GET", f"{messages.model_path(name)}/compare", params=query)

    def promote(
        self, name: str, version: int, *, force: bool = False, dry_run: bool = False
    ) -> Switch:
        """Makes a version live. Without `force` it is refused if it would hurt a tenant."""
        content = messages.switch({"version": version, "force": force}, dry_run)
        return Switch(**self._call("POST", f"{messages.model_path(name)}/promote", **content))

    def rollback(self, name: str, *, dry_run: bool = False) -> Switch:
        """Makes the version that was live before live again."""
        return Switch(
            **self._call(
                "POST", f"{messages.model_path(name)}/rollback", **messages.switch({}, dry_run)
            )
        )

    def review_queue(self, status: str = "open") -> Iterator[KeptPicture]:
        """The tenant's kept pictures that are `open`, `skipped` or `labelled`, oldest first."""
        path, after = f"{self._policy_path()}/review", None
        while True:
            page = self._call("GET", path, params=messages.given(status=status, after=after))
            for fields in page["items"]:
                yield KeptPicture(**fields)
            if not (after := page["next"]):
                return

    def review_groups(self) -> list[Group]:
        """Its rejected pictures that look alike, the least familiar first."""
        reply = self._call("GET", f"{self._policy_path()}/review/groups")
        return [Group(**fields) for fields in reply["groups"]]

    def image(self, id: str) -> bytes:
        """A kept picture's file."""
        return (self._send("GET", f"{messages.picture_path(id)}/image")).content

    def erase(self, id: str) -> None:
        """Erases a kept picture."""
        self._send("DELETE", messages.picture_path(id))

    def labels(self, after: str | None = None) -> Iterator[Label]:
        """The tenant's labels in order of arrival, or those after an earlier one's `cursor`."""
        while True:
            page = self._call("GET", "v1/feedback", params=messages.given(after=after))
            for fields in page["items"]:
                yield Label(**fields)
            if not (after := page["next"]):
                return

    def export(self, file: str | os.PathLike[str]) -> None:
        """Saves the tenant's labelled pictures as a zip."""
        path = f"{self._policy_path()}/export"
        response = self._send("GET", path, stream=True, timeout=None)
        with closing(response), Path(file).open("wb") as target:
            for chunk in response.iter_bytes():
                target.write(chunk)

    def improve(
        self, name: str = "default", *, quick: bool | None = None, tenants: list[str] | None = None
    ) -> str:
        """Starts to make a model's next version from reviewed pictures. Returns the job's id."""
        body = messages.given(quick=quick, tenants=tenants)
        return (self._call("POST", f"{messages.model_path(name)}/improve", json=body))["job"]

    def certify(self, name: str, version: int, *, tenants: list[str] | None = None) -> str:
        """Starts to test a version on each tenant's kept pictures. Returns the job's id."""
        body = messages.given(version=version, tenants=tenants)
        return (self._call("POST", f"{messages.model_path(name)}/certify", json=body))["job"]

    def job(self, id: str, *, wait: bool = False) -> Job:
        """A job as it is now, or with `wait` once it has ended."""
        while not (job := Job(**self._call("GET", messages.job_path(id)))).has_ended and wait:
            time.sleep(_JOB_SECONDS)
        return job

    def cancel(self, id: str) -> Job:
        """Cancels a job."""
        return Job(**self._call("DELETE", messages.job_path(id)))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _policy_path(self) -> str:
        self._tenant = self._tenant or self._call("GET", "v1/whoami")["tenant"] or "default"
        return messages.path_of(self._tenant)

    def _call(self, method: str, path: str, **content: Any) -> dict[str, Any]:
        return self._send(method, path, **content).json()

    def _send(
        self, method: str, path: str, *, stream: bool = False, **content: Any
    ) -> httpx.Response:
        for attempt in itertools.count():
            request = self._http.build_request(method, path, **content)
            try:
                response = self._http.send(request, stream=stream)
            except httpx.TransportError as error:
                pause = messages.pause_after_failure(error, attempt)
                if pause is None or attempt >= self._retries:
                    raise
            else:
                if not response.is_success:
                    response.read()
                if response.status_code != 429 or attempt >= self._retries:
                    break
                pause = messages.pause(response, attempt)
            time.sleep(pause)
        return messages.check(response)


class AsyncClient(_BaseClient[httpx.AsyncClient]):
    """An asyncio client of the service, with the arguments and methods of `Client`."""

    _kind = httpx.AsyncClient

    async def predict(
        self,
        *images: Image,
        alpha: float | None = None,
        top_k: int = 1,
        trust: bool = False,
        reference: str | None = None,
    ) -> Prediction:
        content = await asyncio.to_thread(
            messages.prediction, images, alpha, top_k, trust, reference
        )
        return Prediction(**await self._call("POST", "v1/predict", **content))

    async def feedback(
        self, labels: Mapping[str, str | None], *, new_classes: bool = False
    ) -> FeedbackReply:
        return FeedbackReply(
            **await self._call("POST", "v1/feedback", json=messages.items(labels, new_classes))
        )

    async def policy(self) -> Policy:
        return Policy(**await self._call("GET", await self._policy_path()))

    async def update_policy(
        self, *, dry_run: bool = False, wait: Literal["certified"] | None = None, **changes: Any
    ) -> Policy:
        content = messages.write(changes, dry_run, wait)
        return Policy(**await self._call("PATCH", await self._policy_path(), **content))

    async def create_tenant(self, **policy: Any) -> Policy:
        return Policy(**await self._call("PUT", await self._policy_path(), json=policy))

    async def end_alarm(self) -> Policy:
        return Policy(**await self._call("DELETE", f"{await self._policy_path()}/alarm"))

    async def models(self) -> list[Model]:
        return [Model(**fields) for fields in (await self._call("GET", "v1/models"))["models"]]

    async def push(self, folder: str | os.PathLike[str], name: str = "default") -> Upload:
        with await asyncio.to_thread(messages.archive, Path(folder)) as file:
            content = messages.upload(file, messages.AsyncBody(file))
            return Upload(**await self._call("PUT", messages.model_path(name), **content))

    async def compare(self, name: str, version: int, tenant: str | None = None) -> dict[str, Any]:
        query = {"version": version, "tenant": tenant or self._tenant or "default"}
        return await self._call("GET", f"{messages.model_path(name)}/compare", params=query)

    async def promote(
        self, name: str, version: int, *, force: bool = False, dry_run: bool = False
    ) -> Switch:
        content = messages.switch({"version": version, "force": force}, dry_run)
        return Switch(**await self._call("POST", f"{messages.model_path(name)}/promote", **content))

    async def rollback(self, name: str, *, dry_run: bool = False) -> Switch:
        content = messages.switch({}, dry_run)
        return Switch(
            **await self._call("POST", f"{messages.model_path(name)}/rollback", **content)
        )

    async def review_queue(self, status: str = "open") -> AsyncIterator[KeptPicture]:
        path, after = f"{await self._policy_path()}/review", None
        while True:
            page = await self._call("GET", path, params=messages.given(status=status, after=after))
            for fields in page["items"]:
                yield KeptPicture(**fields)
            if not (after := page["next"]):
                return

    async def review_groups(self) -> list[Group]:
        reply = await self._call("GET", f"{await self._policy_path()}/review/groups")
        return [Group(**fields) for fields in reply["groups"]]

    async def image(self, id: str) -> bytes:
        return (await self._send("GET", f"{messages.picture_path(id)}/image")).content

    async def erase(self, id: str) -> None:
        await self._send("DELETE", messages.picture_path(id))

    async def labels(self, after: str | None = None) -> AsyncIterator[Label]:
        while True:
            page = await self._call("GET", "v1/feedback", params=messages.given(after=after))
            for fields in page["items"]:
                yield Label(**fields)
            if not (after := page["next"]):
                return

    async def export(self, file: str | os.PathLike[str]) -> None:
        path = f"{await self._policy_path()}/export"
        async with aclosing(await self._send("GET", path, stream=True, timeout=None)) as response:
            with Path(file).open("wb") as target:
                async for chunk in response.aiter_bytes():
                    target.write(chunk)

    async def improve(
        self, name: str = "default", *, quick: bool | None = None, tenants: list[str] | None = None
    ) -> str:
        body = messages.given(quick=quick, tenants=tenants)
        return (await self._call("POST", f"{messages.model_path(name)}/improve", json=body))["job"]

    async def certify(self, name: str, version: int, *, tenants: list[str] | None = None) -> str:
        body = messages.given(version=version, tenants=tenants)
        return (await self._call("POST", f"{messages.model_path(name)}/certify", json=body))["job"]

    async def job(self, id: str, *, wait: bool = False) -> Job:
        while not (job := Job(**await self._call("GET", messages.job_path(id)))).has_ended and wait:
            await asyncio.sleep(_JOB_SECONDS)
        return job

    async def cancel(self, id: str) -> Job:
        return Job(**await self._call("DELETE", messages.job_path(id)))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _policy_path(self) -> str:
        self._tenant = self._tenant or (await self._call("GET", "v1/whoami"))["tenant"] or "default"
        return messages.path_of(self._tenant)

    async def _call(self, method: str, path: str, **content: Any) -> dict[str, Any]:
        return (await self._send(method, path, **content)).json()

    async def _send(
        self, method: str, path: str, *, stream: bool = False, **content: Any
    ) -> httpx.Response:
        for attempt in itertools.count():
            request = self._http.build_request(method, path, **content)
            try:
                response = await self._http.send(request, stream=stream)
            except httpx.TransportError as error:
                pause = messages.pause_after_failure(error, attempt)
                if pause is None or attempt >= self._retries:
                    raise
            else:
                if not response.is_success:
                    await response.aread()
                if response.status_code != 429 or attempt >= self._retries:
                    break
                pause = messages.pause(response, attempt)
            await asyncio.sleep(pause)
        return messages.check(response)
