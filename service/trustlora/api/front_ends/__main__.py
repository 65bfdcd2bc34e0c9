"""A front end's process. Its arguments are the descriptors of the listener, link and arena."""

import asyncio
import gc
import signal
import socket
import sys
from types import FrameType
from typing import Any

import uvicorn

from trustlora import garbage_collection
from trustlora.api.front_ends.app import FrontEnd
from trustlora.api.front_ends.arena import ArenaWriter
from trustlora.api.front_ends.link import Link
from trustlora.api.front_ends.messages import Configure, Stop, ToFrontEnd, ToService
from trustlora.api.front_ends.service_client import ServiceClient
from trustlora.api.http_protocol import uvicorn_config
from trustlora.logs import logging_as

# uvicorn ticks ten times a second.
_TICKS_BETWEEN_TRIMS = 50


class _Server(uvicorn.Server):
    """A front end's server, which the service alone tells when to stop."""

    def __init__(self, service: ServiceClient, configuration: Configure) -> None:
        self._app, self._arena = FrontEnd(service, configuration), service.arena
        self._gone = service.gone
        self._failures = 0
        super().__init__(uvicorn_config(self._app, configuration.settings, lifespan="off"))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A signal often goes to the whole group, so it is ignored."""

    async def on_tick(self, counter: int) -> bool:
        # Answered requests leave no cycles, and looking for some took a tenth of the time.
        # A failed one does, through its traceback, and that holds its body.
        failures, is_due = self._app.predictions.failures, counter % _TICKS_BETWEEN_TRIMS == 0
        if is_due or failures > self._failures:
            self._failures = failures
            gc.collect()
            self._arena.trim()
        self.should_exit |= self._gone.done()
        return await super().on_tick(counter)

    def take(self, message: ToFrontEnd) -> None:
        if isinstance(message, Stop):
            self.config.timeout_lame_duck, self.should_exit = message.drain_seconds, True
        elif not isinstance(message, Configure):
            self._app.take(message)


async def _serve(listener: int, end: int, arena: int) -> None:
    link = Link[ToService, ToFrontEnd]()
    configured: asyncio.Future[tuple[_Server, Configure]] = asyncio.Future()

    def take(message: ToFrontEnd) -> None:
        if isinstance(message, Configure):
            service = ServiceClient(link, ArenaWriter(arena))
            configured.set_result((_Server(service, message), message))
        else:
            configured.result()[0].take(message)

    await link.open(socket.socket(fileno=end), take)
    either: list[asyncio.Future[Any]] = [configured, link.closed]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if configured.done():
        server, configuration = configured.result()
        garbage_collection.freeze_loaded_objects()
        garbage_collection.collect_seldom()
        with logging_as(configuration.settings.log_format):
            await server.serve([socket.socket(fileno=listener)])


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    loops = uvicorn.Config("", log_config=None).get_loop_factory()
    with asyncio.Runner(loop_factory=loops) as runner:
        runner.run(_serve(*map(int, sys.argv[1:])))
