"""A server that, told to stop, first lets load balancers turn elsewhere."""

import logging
import signal
import socket
from types import FrameType

import uvicorn

from trustlora.api.app import create_app
from trustlora.api.http_protocol import uvicorn_config
from trustlora.app import Service

_log = logging.getLogger(__name__)


class DrainingServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        app = create_app(service)
        super().__init__(uvicorn_config(app))
        self.service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Ctrl+C comes from a person, who has no load balancer to wait for.
        if sig == signal.SIGTERM and not self.should_exit:
            self.config.timeout_lame_duck = self.service.settings.drain_seconds
        self.service.draining.set()
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("Stopping, once the requests under way are answered.")
        await self.stop_helpers()
        await super().shutdown(sockets)

    async def stop_helpers(self) -> None:
        """While this server still answers."""
