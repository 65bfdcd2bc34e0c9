"""What becomes of a front end's requests when the service is gone."""

import asyncio
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from trustlora.errors import Unavailable

_GONE = "The service behind this front end has stopped. Retry shortly."


class CutOffMiddleware:
    """Once `gone` is done, it fails the requests under way, and any later ones, with 503."""

    def __init__(self, app: ASGIApp, gone: asyncio.Future[None]) -> None:
        self._app = app
        self._gone = gone
        self._under_way: set[asyncio.Task[Any]] = set()
        gone.add_done_callback(self._cancel_all)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        task = asyncio.current_task()
        assert task
        self._under_way.add(task)
        try:
            if not self._gone.done():
                return await self._app(scope, receive, send)
        except asyncio.CancelledError:
            if not self._gone.done():
                raise
        finally:
            self._under_way.discard(task)
        raise Unavailable(_GONE)

    def _cancel_all(self, _: object) -> None:
        for task in self._under_way:
            task.cancel()
