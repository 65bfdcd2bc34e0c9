"""Limits on a request's time, and on the bytes that all requests' bodies hold together."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trustlora.api.scopes import header, route_path, tenant_named
from trustlora.errors import DeadlineExceeded, InvalidInput, SlowBody
from trustlora.settings import Settings
from trustlora.tenants.admission import body_quota


class BodyLimits:
    """The limits on the bodies that one process reads: their pauses, and their sum of bytes."""

    def __init__(self, settings: Settings) -> None:
        self._longest_pause = settings.body_timeout
        self._quota = body_quota(settings)

    @contextmanager
    def applied_to(self, receive: Receive, owner: str | None, deadline: float) -> Iterator[Receive]:
        """A limited `receive`, whose bytes count against any `owner` until the context ends."""
        held, has_more = 0, True

        async def limited_receive() -> Message:
            nonlocal held, has_more
            if not has_more:
                return await receive()
            message = await self._next_part(receive, deadline)
            has_more = message.get("more_body", False)
            if owner is not None and (size := len(message.get("body", b""))):
                self._quota.take(owner, size, begun_with=held)
                held += size
            return message

        try:
            yield limited_receive
        finally:
            if held and owner is not None:
                self._quota.give_back(owner, held)

    async def _next_part(self, receive: Receive, deadline: float) -> Message:
        pause, left = self._longest_pause, deadline - time.monotonic()
        try:
            async with asyncio.timeout(min(pause, left)):
                return await receive()
        except TimeoutError:
            raise SlowBody(
                f"No part of the body came for {pause:g} s. Send it again, or raise --body-timeout."
                if pause < left
                else "The body had not come by the deadline. Raise X-Timeout or --request-timeout."
            ) from None


class RequestLimitsMiddleware:
    """Sets the scope's `deadline` and `owner`, and applies the limits on its body."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._longest = settings.request_timeout
        self._bodies = BodyLimits(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        deadline = scope["deadline"] = time.monotonic() + self._seconds_allowed(scope)
        owner = scope["owner"] = scope.get("tenant") or tenant_named(scope)
        goes_to_disk = scope["method"] == "PUT" and route_path(scope).startswith("/v1/models/")
        with self._bodies.applied_to(
            receive, None if goes_to_disk else owner, deadline
        ) as limited_receive:
            await self._app(scope, limited_receive, send)

    def _seconds_allowed(self, scope: Scope) -> float:
        if (given := header(scope, b"x-timeout")) is None:
            return self._longest
        try:
            seconds = float(given)
        except ValueError:
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise InvalidInput("X-Timeout must be a number of seconds above 0, such as 2.5.")
        return min(seconds, self._longest)


@asynccontextmanager
async def while_wanted(request: Request) -> AsyncIterator[None]:
    """Cancels its body at the request's deadline, or when the caller leaves.

    Cancelled work leaves the queue, and never reaches the device. The request's own body must have
    been read.
    """

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        if not timeout.expired():
            timeout.reschedule(0)

    try:
        async with asyncio.timeout(request.scope["deadline"] - time.monotonic()) as timeout:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                has_left = not watching.cancel()
    except TimeoutError:
        if has_left:
            raise ClientDisconnect from None
        raise DeadlineExceeded(
            "The deadline passed before the answer was ready. Send less, or raise X-Timeout or "
            "--request-timeout."
        ) from None
