"""Runs the application on uvicorn, with any front ends and gRPC, and stops it gracefully."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from types import FrameType

import uvicorn

from trustlora import garbage_collection
from trustlora.api.app import create_app
from trustlora.api.front_ends.pool import FrontEndPool
from trustlora.api.http_protocol import uvicorn_config
from trustlora.app import Service
from trustlora.errors import Conflict, InvalidInput
from trustlora.settings import Settings

_log = logging.getLogger(__name__)


def bind(host: str, port: int, option: str = "--port") -> socket.socket:
    """The listening socket. Bind it before the model loads, so that a taken port fails at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise Conflict(
            f"Cannot listen on {host}:{port} ({error.strerror}). Pass another {option} or --host."
        ) from None


def reserve_grpc_port(settings: Settings) -> AbstractContextManager[socket.socket | None]:
    """A socket that keeps any `--grpc-port` while the model loads."""
    if settings.grpc_port is None:
        return nullcontext()
    if not find_spec("grpc"):
        raise InvalidInput("--grpc-port needs the extra `grpc`: pip install 'trustlora[grpc]'.")
    return bind(settings.host, settings.grpc_port, "--grpc-port")


def _local_address(listener: socket.socket) -> str:
    """The host and port at which this machine reaches a socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class HttpServer(uvicorn.Server):
    """The service's server. Told to stop, it first lets load balancers turn elsewhere."""

    def __init__(
        self,
        service: Service,
        listener: socket.socket,
        grpc_placeholder: socket.socket | None = None,
    ) -> None:
        super().__init__(uvicorn_config(app := create_app(service), service.settings))
        self.service = service
        scheme = "https" if service.settings.ssl_certfile else "http"
        self.address = f"{scheme}://{_local_address(listener)}"
        self.grpc_address = _local_address(grpc_placeholder) if grpc_placeholder else None
        self._listener = listener
        self._front_ends = FrontEndPool(app, service, listener)
        self._on_started: Callable[[], None] | None = None
        self._grpc = None
        if grpc_placeholder:
            from trustlora.api.grpc.server import GrpcServer

            self._grpc = GrpcServer(app, service.settings, grpc_placeholder)

    @property
    def front_end_count(self) -> int:
        return self._front_ends.count

    def take_over_process(self) -> None:
        """From now on SIGINT and SIGTERM stop this server. For the main thread of a command."""
        # uvicorn raises a stop signal again once it has drained, which would skip our clean-up.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, self.handle_exit)
        garbage_collection.freeze_loaded_objects()

    def serve_until_stopped(self, on_started: Callable[[], None] | None = None) -> None:
        """`on_started` is called once every port takes connections."""
        self._on_started = on_started
        with self._listener:
            self.run([] if self._front_ends.count else [self._listener])

    def stop(self) -> None:
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Ctrl+C comes from a person, who has no load balancer to wait for.
        if sig == signal.SIGTERM and not self.should_exit:
            self.config.timeout_lame_duck = self.service.settings.drain_seconds
        self.service.draining.set()
        super().handle_exit(sig, frame)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._grpc:
            await self._grpc.start()
        await super().startup(sockets)
        self._front_ends.start()
        if self._on_started:
            self._on_started()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("Stopping, once the requests under way are answered.")
        if self._grpc:
            # uvicorn waits for the tasks in this set, unless a second Ctrl+C forces it out.
            draining = asyncio.create_task(self._grpc.drain(self.config.timeout_lame_duck))
            self.server_state.tasks.add(draining)
            draining.add_done_callback(self.server_state.tasks.discard)
        if self._front_ends.count:  # They hold the connections, so they do the draining.
            await self._front_ends.stop(self.config.timeout_lame_duck)
            self.config.timeout_lame_duck = 0
        await super().shutdown(sockets)
        if self._grpc:
            await self._grpc.stop()
