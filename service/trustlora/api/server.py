"""Runs the application on uvicorn."""

import signal
import socket
import tempfile
from contextlib import ExitStack

from trustlora import garbage_collection
from trustlora.api.draining import DrainingServer
from trustlora.api.front_ends.pool import ServerWithFrontEnds
from trustlora.app import Service
from trustlora.errors import Conflict


def bind(host: str, port: int) -> socket.socket:
    """Called before the model loads, so that a taken port fails at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise Conflict(
            f"Cannot listen on {host}:{port} ({error.strerror}). Pass another --port or --host."
        ) from None


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer:
    """A command's server. From its creation on, SIGINT and SIGTERM stop it gracefully."""

    def __init__(self, service: Service, listener: socket.socket) -> None:
        self.service = service
        self.address = address(listener)
        self._listener = listener
        has_front_ends = service.settings.front_ends > 0
        self._server = (
            ServerWithFrontEnds(service, listener) if has_front_ends else DrainingServer(service)
        )
        # uvicorn raises a stop signal again once it has drained, which would skip our clean-up.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, self._server.handle_exit)

    def serve(self) -> None:
        garbage_collection.freeze_loaded_objects()
        with self._listener, ExitStack() as stack:
            own = self._listener
            if self.service.settings.front_ends:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="trustlora-"))
                own = stack.enter_context(socket.socket(socket.AF_UNIX))
                own.bind(f"{folder}/socket")
            self._server.run([own])

    def stop(self) -> None:
        self._server.should_exit = True
