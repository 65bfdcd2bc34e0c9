"""A front end's process. Its arguments are the descriptors of the listener and of its link."""

import asyncio
import signal
import socket
import sys
from types import FrameType

import uvicorn

from trustlora.api.front_ends.app import FrontEnd
from trustlora.api.front_ends.link import Configure, Link, Stop, ToFrontEnd, ToService
from trustlora.api.http_protocol import uvicorn_config
from trustlora.logs import logging_as


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A signal often goes to the whole group. The service alone says when to stop."""


async def _serve(listener: socket.socket, end: socket.socket) -> None:
    link = await Link[ToService, ToFrontEnd].over(end)
    messages = link.messages()
    if not isinstance(configuration := await anext(messages, None), Configure):
        return
    app = FrontEnd(link, configuration)
    server = _Server(uvicorn_config(app, configuration.settings, lifespan="off"))

    async def listen() -> None:
        async for message in messages:
            if isinstance(message, Stop):
                server.config.timeout_lame_duck, server.should_exit = message.drain_seconds, True
            elif not isinstance(message, Configure):
                app.take(message)
        app.cut_off()
        server.should_exit = True

    listening = asyncio.create_task(listen())
    with logging_as(configuration.settings.log_format):
        await server.serve([listener])
    listening.cancel()


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    loops = uvicorn.Config("", log_config=None).get_loop_factory()
    with asyncio.Runner(loop_factory=loops) as runner:
        runner.run(_serve(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
