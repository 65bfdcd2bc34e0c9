"""The gRPC server, which shares the HTTP server's event loop and application."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from functools import partial

import grpc
from starlette.types import ASGIApp

from trustlora.api.grpc.call import Call
from trustlora.api.grpc.messages import SERVICE
from trustlora.api.grpc.methods import METHODS, HttpReply, serialized
from trustlora.errors import Conflict
from trustlora.settings import MIB, Settings

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_TRAILERS = ("x-request-id", "retry-after")


class GrpcServer:
    """Serves the protocol's methods, in the place of a socket that has kept the port for it."""

    def __init__(self, app: ASGIApp, settings: Settings, placeholder: socket.socket) -> None:
        self._app = app
        self._settings = settings
        self._placeholder = placeholder
        self._requests: set[asyncio.Task[HttpReply]] = set()

    async def start(self) -> None:
        # These read their own message, unlike unary handlers, so a refused one is never read.
        # On the wire the two kinds are the same.
        handlers = {
            name: grpc.stream_unary_rpc_method_handler(partial(self._answer, name))
            for name in METHODS
        }
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)],
            options=self._options(),
        )
        self._listen()
        await self._server.start()

    async def drain(self, seconds: float) -> None:
        """Serves on for so long, then closes the port and answers the calls under way."""
        await asyncio.sleep(seconds)
        await self._server.stop(self._settings.body_timeout + self._settings.request_timeout)

    async def stop(self) -> None:
        """Ends any call that is left."""
        await self._server.stop(None)
        await asyncio.gather(*self._requests)

    def _options(self) -> list[tuple[str, int]]:
        # The margin lets the route judge a message that is near its limit.
        most_bytes = min(self._settings.max_request_bytes + MIB, 2**31 - 1)
        return [
            ("grpc.max_receive_message_length", most_bytes),
            # Or a second service could bind the same port, and take some of the calls.
            ("grpc.so_reuseport", 0),
            # The lowest bit stands for no compression, which is all that HTTP takes too.
            ("grpc.compression_enabled_algorithms_bitset", 1),
        ]

    def _listen(self) -> None:
        host, port = self._placeholder.getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._placeholder.close()  # gRPC cannot take over a socket.
        try:
            if certfile := self._settings.ssl_certfile:
                pair = (self._settings.ssl_keyfile or certfile).read_bytes(), certfile.read_bytes()
                self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                self._server.add_insecure_port(address)
        except RuntimeError:
            raise Conflict(
                f"gRPC cannot listen on {address}. The line that it logged has the cause."
            ) from None

    async def _answer(
        self, name: str, _: AsyncIterator[bytes], context: grpc.aio.ServicerContext
    ) -> bytes:
        call = Call(METHODS[name], context)
        scheme = "https" if self._settings.ssl_certfile else "http"
        self._requests.add(request := asyncio.create_task(call.run(self._app, scheme)))
        request.add_done_callback(self._requests.discard)
        try:
            # gRPC cancels this task at the deadline, or when the caller leaves. The application
            # would count that as its own failure, so it hears of a disconnection instead.
            reply = await asyncio.shield(request)
        finally:
            call.has_ended.set()
        trailers = tuple((key, reply.headers[key]) for key in _TRAILERS if key in reply.headers)
        if reply.status not in METHODS[name].statuses:
            code = _CODES.get(reply.status, grpc.StatusCode.UNKNOWN)
            await context.abort(code, json.loads(reply.body)["error"], trailers)
        context.set_trailing_metadata(trailers)
        return serialized(name, reply)
