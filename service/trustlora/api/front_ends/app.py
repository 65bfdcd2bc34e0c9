"""A front end's application. It reads plain predictions itself, and passes all else on unread.

It never imports torch, so it starts in a moment and takes little memory.
"""

import asyncio
import itertools
import time

import httpx
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from trustlora.api.access import Access
from trustlora.api.bodies import read_images
from trustlora.api.errors import defect, refusal
from trustlora.api.front_ends.link import Ask, Link, Reply
from trustlora.errors import TrustLoraError, Unavailable
from trustlora.images.plain_jpeg import as_plain_jpeg
from trustlora.settings import Settings

_GONE = "The service behind this front end has stopped. Retry shortly."
# These describe one connection, and uvicorn writes the last two itself.
_NOT_PASSED_ON = {b"connection", b"keep-alive", b"transfer-encoding", b"expect", b"date", b"server"}


class FrontEnd:
    def __init__(self, link: Link, settings: Settings, service_socket: str, sniffs: bool) -> None:
        self._link = link
        self._settings = settings
        self._sniffs = sniffs
        self._access = Access(self._predict, settings)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._service = httpx.AsyncHTTPTransport(uds=service_socket, limits=limits)
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[bytes | TrustLoraError | None]] = {}
        self._is_cut_off = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_plain = (scope["method"], scope["path"], scope["query_string"]) == (
            "POST",
            "/v1/predict",
            b"",
        )
        try:
            await (self._access if is_plain else self._pass_on)(scope, receive, send)
        except ClientDisconnect:
            return

    def take(self, reply: Reply) -> None:
        if (future := self._waiting.pop(reply.number, None)) and not future.done():
            future.set_result(reply.outcome)

    def cut_off(self) -> None:
        self._is_cut_off = True
        for number in list(self._waiting):
            self.take(Reply(number, Unavailable(_GONE)))

    async def _predict(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun, request, number = time.perf_counter(), Request(scope, receive), next(self._numbers)
        files: list[bytes | TrustLoraError] | TrustLoraError
        try:
            files = list(map(self._sniffed, await read_images(request, self._settings)))
        except TrustLoraError as error:
            files = error
        future = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._link.send(
            Ask(number, request.headers.get("x-tenant"), files, time.perf_counter() - begun)
        )
        if self._is_cut_off:
            self.cut_off()
        match await future:
            case bytes(body):
                response = Response(body, media_type="application/json")
            case TrustLoraError() as refused:
                response = refusal(refused)
            case _:
                response = defect()
        await response(scope, receive, send)

    def _sniffed(self, file: bytes | TrustLoraError) -> bytes | TrustLoraError:
        if self._sniffs and isinstance(file, bytes):
            return as_plain_jpeg(file, self._settings.max_image_pixels) or file
        return file

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        query = scope["query_string"]
        request = httpx.Request(
            scope["method"],
            "http://localhost",
            headers=[pair for pair in scope["headers"] if pair[0] not in _NOT_PASSED_ON],
            content=Request(scope, receive).stream(),
            extensions={"target": scope["raw_path"] + b"?" * bool(query) + query},
        )
        response: Response
        try:
            answer = await self._service.handle_async_request(request)
        except httpx.TransportError:
            response = refusal(Unavailable(_GONE))
        else:
            closing = BackgroundTask(answer.aclose)
            response = StreamingResponse(answer.aiter_raw(), answer.status_code, background=closing)
            named = ((name.lower(), value) for name, value in answer.headers.raw)
            response.raw_headers = [pair for pair in named if pair[0] not in _NOT_PASSED_ON]
        await response(scope, receive, send)
