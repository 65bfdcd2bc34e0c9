"""A front end's application. It reads plain predictions itself, and passes all else on unread.

It never imports torch, so it starts in a moment and takes little memory.
"""

import asyncio
import itertools
import time
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trustlora.api.bodies import read_images
from trustlora.api.errors import defect, refusal
from trustlora.api.front_ends.link import Ask, Cancel, Credentials, Link, Reply
from trustlora.api.front_ends.remote_request import GONE, Proxy
from trustlora.api.middleware.limits import RequestLimitsMiddleware, while_wanted
from trustlora.api.scopes import REQUEST_ID, header, request_id_of
from trustlora.errors import Forbidden, TrustLoraError, Unauthorized, Unavailable
from trustlora.images.plain_jpeg import as_plain_jpeg
from trustlora.settings import Settings

_CREDENTIALS = {b"authorization", b"x-tenant", b"host", b"origin"}
_MOST_PROVEN = 20_000
_MOST_PROVEN_BYTES = 1024

_Outcome = bytes | TrustLoraError | None


def _credentials(scope: Scope) -> Credentials:
    return tuple(pair for pair in scope["headers"] if pair[0] in _CREDENTIALS)


class FrontEnd:
    """It reads a body only for credentials that the service has accepted before.

    So strangers cannot fill its memory. The service still checks each request.
    """

    def __init__(self, link: Link, settings: Settings, service_socket: str, sniffs: bool) -> None:
        self._link = link
        self._settings = settings
        self._sniffs = sniffs
        self._proxy = Proxy(service_socket, settings)
        self._limited = RequestLimitsMiddleware(self._predict, settings, self._whose_body)
        self._proven: set[Credentials] = set()
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[_Outcome]] = {}
        self._is_cut_off = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = scope["method"], scope["path"], scope["query_string"]
        is_plain, credentials = asked == ("POST", "/v1/predict", b""), _credentials(scope)
        with suppress(ClientDisconnect):
            if is_plain and credentials in self._proven:
                return await self._limited(scope, receive, send)
            response = await self._proxy.pass_on(scope, receive)
            if is_plain and response.status_code in (200, 429):
                self._remember(credentials)
            await response(scope, receive, send)

    def take(self, reply: Reply) -> None:
        if (future := self._waiting.pop(reply.number, None)) and not future.done():
            future.set_result(reply.outcome)

    def cut_off(self) -> None:
        self._is_cut_off = True
        for number in list(self._waiting):
            self.take(Reply(number, Unavailable(GONE)))

    def _whose_body(self, scope: Scope) -> str:
        """Only the service knows a key's tenant, so each key has a share of its own."""
        key = (header(scope, b"authorization") or b"").partition(b" ")[2].strip()
        admin = self._settings.admin_key
        is_admin = admin is None or key == admin.get_secret_value().encode()
        return str(hash(header(scope, b"x-tenant") if is_admin else key))

    def _remember(self, credentials: Credentials) -> None:
        if len(self._proven) >= _MOST_PROVEN:
            self._proven.clear()
        if sum(len(name + value) for name, value in credentials) <= _MOST_PROVEN_BYTES:
            self._proven.add(credentials)

    async def _predict(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun, own_id, credentials = time.perf_counter(), request_id_of(scope), _credentials(scope)
        files: list[bytes | TrustLoraError] | TrustLoraError
        try:
            images = await read_images(Request(scope, receive), self._settings)
            files = list(map(self._sniffed, images))
        except TrustLoraError as error:
            files = error
        taken = time.perf_counter() - begun
        ask = Ask(next(self._numbers), own_id, credentials, files, scope["deadline"], taken)
        match await self._outcome_of(ask, receive):
            case bytes(body):
                response = Response(body, media_type="application/json")
            case TrustLoraError() as refused:
                response = refusal(refused, scope)
                if isinstance(refused, Unauthorized | Forbidden):
                    self._proven.discard(credentials)
            case _:
                response = defect(scope)
        response.raw_headers.append((REQUEST_ID, own_id.encode()))
        await response(scope, receive, send)

    async def _outcome_of(self, ask: Ask, receive: Receive) -> _Outcome:
        future = self._waiting[ask.number] = asyncio.get_running_loop().create_future()
        self._link.send(ask)
        if self._is_cut_off:
            self.cut_off()
        if isinstance(ask.files, TrustLoraError):
            return await future
        try:
            async with while_wanted(None, receive):
                return await future
        except ClientDisconnect:
            self._waiting.pop(ask.number, None)
            self._link.send(Cancel(ask.number))
            raise

    def _sniffed(self, file: bytes | TrustLoraError) -> bytes | TrustLoraError:
        if self._sniffs and isinstance(file, bytes):
            return as_plain_jpeg(file, self._settings.max_image_pixels) or file
        return file
