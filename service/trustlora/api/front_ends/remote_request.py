"""Passes a request on to the service as it comes, without reading it."""

import asyncio
import time
from collections.abc import AsyncIterator

import httpx
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope

from trustlora.api.errors import refusal
from trustlora.api.middleware.limits import next_part, while_wanted
from trustlora.errors import SlowBody, Unavailable
from trustlora.settings import Settings

GONE = "The service behind this front end has stopped. Retry shortly."
# These describe one connection, and uvicorn writes the last two itself.
_NOT_PASSED_ON = {b"connection", b"keep-alive", b"transfer-encoding", b"expect", b"date", b"server"}


class Proxy:
    def __init__(self, service_socket: str, settings: Settings) -> None:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._service = httpx.AsyncHTTPTransport(uds=service_socket, limits=limits)
        self._settings = settings

    async def pass_on(self, scope: Scope, receive: Receive) -> Response:
        deadline, is_read = time.monotonic() + self._settings.request_timeout, asyncio.Event()

        async def body() -> AsyncIterator[bytes]:
            request = Request(scope, lambda: next_part(receive, self._settings, deadline))
            async for chunk in request.stream():
                yield chunk
            is_read.set()

        async def receive_afterwards() -> Message:
            await is_read.wait()
            return await receive()

        query = scope["query_string"]
        request = httpx.Request(
            scope["method"],
            "http://localhost",
            headers=[pair for pair in scope["headers"] if pair[0] not in _NOT_PASSED_ON],
            content=body(),
            extensions={"target": scope["raw_path"] + b"?" * bool(query) + query},
        )
        try:
            async with while_wanted(None, receive_afterwards):
                answer = await self._service.handle_async_request(request)
        except httpx.TransportError:
            return refusal(Unavailable(GONE), scope)
        except SlowBody as error:
            return refusal(error, scope)
        closing = BackgroundTask(answer.aclose)
        response = StreamingResponse(answer.aiter_raw(), answer.status_code, background=closing)
        named = ((name.lower(), value) for name, value in answer.headers.raw)
        response.raw_headers = [pair for pair in named if pair[0] not in _NOT_PASSED_ON]
        return response
