"""Runs the application on uvicorn, with or without front ends, and stops it gracefully."""

import logging
import signal
import socket
from types import FrameType

import uvicorn

from trustlora import garbage_collection
from trustlora.api.app import create_app
from trustlora.api.front_ends.pool import FrontEndPool
from trustlora.api.http_protocol import uvicorn_config
from trustlora.app import Service
from trustlora.errors import Conflict

_log = logging.getLogger(__name__)


def bind(host: str, port: int) -> socket.socket:
    """The listening socket. Bind it before the model loads, so that a taken port fails at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise Conflict(
            f"Cannot listen on {host}:{port} ({error.strerror}). Pass another --port or --host."
        ) from None


class HttpServer(uvicorn.Server):
    """The service's server. Told to stop, it first lets load balancers turn elsewhere."""

    def __init__(self, service: Service, listener: socket.socket) -> None:
        super().__init__(uvicorn_config(app := create_app(service), service.settings))
        self.service = service
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        scheme = "https" if service.settings.ssl_certfile else "http"
        self.address = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        self._listener = listener
        self._front_ends = FrontEndPool(app, service, listener)

    def take_over_process(self) -> None:
        """From now on SIGINT and SIGTERM stop this server. For the main thread of a command."""
        # uvicorn raises a stop signal again once it has drained, which would skip our clean-up.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, self.handle_exit)
        garbage_collection.freeze_loaded_objects()

    def serve_until_stopped(self) -> None:
        with self._listener:
            self.run([] if self.service.settings.front_ends else [self._listener])

    def stop(self) -> None:
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Ctrl+C comes from a person, who has no load balancer to wait for.
        if sig == signal.SIGTERM and not self.should_exit:
            self.config.timeout_lame_duck = self.service.settings.drain_seconds
        self.service.draining.set()
        super().handle_exit(sig, frame)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._front_ends.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("Stopping, once the requests under way are answered.")
        if self.service.settings.front_ends:  # They hold the connections, so they do the draining.
            await self._front_ends.stop(self.config.timeout_lame_duck)
            self.config.timeout_lame_duck = 0
        await super().shutdown(sockets)
