"""Limits on a request's time, and on the bytes that all requests hold together."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trustlora.api.errors import refusal
from trustlora.api.scopes import header
from trustlora.errors import DeadlineExceeded, InvalidInput, SlowBody
from trustlora.settings import Settings
from trustlora.tenants.admission import Admission


class RequestLimitsMiddleware:
    """A body counts from its first byte to the end of its reply, against its `owner`'s share."""

    def __init__(self, app: ASGIApp, settings: Settings, owner: Callable[[Scope], str]) -> None:
        self._app = app
        self._settings = settings
        self._owner = owner
        most = max(
            settings.max_buffered_bytes, settings.max_request_bytes, settings.max_adapter_bytes
        )
        self._buffers = Admission(most, "memory for requests", "--max-buffered-bytes", "bytes")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            deadline = scope["deadline"] = time.monotonic() + self._seconds_allowed(scope)
        except InvalidInput as error:
            return await refusal(error, scope)(scope, receive, send)
        owner, held, has_more = self._owner(scope), 0, True

        async def receive_within_limits() -> Message:
            nonlocal held, has_more
            if not has_more:
                return await receive()
            message = await next_part(receive, self._settings, deadline)
            has_more = message.get("more_body", False)
            if size := len(message.get("body", b"")):
                self._buffers.take(owner, size, begun_with=held)
                held += size
            return message

        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            if held:
                self._buffers.give_back(owner, held)

    def _seconds_allowed(self, scope: Scope) -> float:
        if (given := header(scope, b"x-timeout")) is None:
            return self._settings.request_timeout
        try:
            seconds = float(given)
        except ValueError:
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise InvalidInput("X-Timeout must be a number of seconds above 0, such as 2.5.")
        return min(seconds, self._settings.request_timeout)


async def next_part(receive: Receive, settings: Settings, deadline: float) -> Message:
    pause, left = settings.body_timeout, deadline - time.monotonic()
    try:
        async with asyncio.timeout(min(pause, left)):
            return await receive()
    except TimeoutError:
        raise SlowBody(
            f"No part of the body came for {pause:g} s. Send it again, or raise --body-timeout."
            if pause < left
            else "The body had not come by the deadline. Raise X-Timeout or --request-timeout."
        ) from None


@asynccontextmanager
async def until(deadline: float | None) -> AsyncIterator[asyncio.Timeout]:
    """Cancelled work leaves the queue, and never reaches the device."""
    left = None if deadline is None else deadline - time.monotonic()
    try:
        async with asyncio.timeout(left) as timeout:
            yield timeout
    except TimeoutError:
        raise DeadlineExceeded(
            "The deadline passed before the answer was ready. Send less, or raise X-Timeout or "
            "--request-timeout."
        ) from None


@asynccontextmanager
async def while_wanted(deadline: float | None, receive: Receive) -> AsyncIterator[None]:
    """Until the deadline, or until the caller leaves. The body must have been read."""

    async def watch(timeout: asyncio.Timeout) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not timeout.expired():
            timeout.reschedule(0)

    try:
        async with until(deadline) as timeout:
            watching = asyncio.create_task(watch(timeout))
            try:
                yield
            finally:
                has_left = not watching.cancel()
    except DeadlineExceeded:
        if has_left:
            raise ClientDisconnect from None
        raise
