"""One gRPC call, as a request to an ASGI application."""

import asyncio

import grpc
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from trustlora.api.grpc.methods import HttpReply, Method
from trustlora.errors import MissingBody

# These would describe the body, which the service writes itself.
_IGNORED_METADATA = ("content-", "inference-header-")


class Call:
    """ASGI's `receive` and `send` for a call. Its metadata is the headers, its message the body."""

    def __init__(self, method: Method, context: grpc.aio.ServicerContext) -> None:
        self.has_ended = asyncio.Event()
        """Once it is set, the application hears that the caller has left."""
        self._method = method
        self._context = context
        self._is_read = False
        self._sent: list[Message] = []

    async def run(self, app: ASGIApp, scheme: str) -> HttpReply:
        headers = [
            (name.encode(), value.encode())
            for name, value in self._context.invocation_metadata()
            if isinstance(value, str) and not name.startswith(_IGNORED_METADATA)
        ]
        scope = {
            "type": "http",
            "http_version": "2",
            "scheme": scheme,
            "method": "GET",
            "root_path": "",
            "path": self._method.path,
            "query_string": b"",
            "headers": headers,
            "translation": self._method.translation,
        }
        await app(scope, self._receive, self._send)
        start, *parts = self._sent
        body = b"".join(part.get("body", b"") for part in parts)
        return HttpReply(start["status"], Headers(raw=start["headers"]), body)

    async def _receive(self) -> Message:
        if self._is_read:
            await self.has_ended.wait()
            return {"type": "http.disconnect"}
        self._is_read = True
        # gRPC cannot withdraw a read, so one that has timed out is left to end with the call.
        data = await asyncio.shield(self._context.read())
        if data is grpc.aio.EOF:
            raise MissingBody("The call ended with no message. Send one request.")
        return {"type": "http.request", "body": data}

    async def _send(self, message: Message) -> None:
        self._sent.append(message)
