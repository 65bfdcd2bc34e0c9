"""A front end's process. Its arguments are the descriptors of the listener and of its link."""

import asyncio
import signal
import socket
import sys

import uvicorn

from trustlora.api.front_ends.app import FrontEnd
from trustlora.api.front_ends.link import Link


async def _serve(listener: socket.socket, end: socket.socket) -> None:
    link = await Link.over(end)
    messages = link.messages()
    if (opening := await anext(messages, None)) is None:
        return
    app = FrontEnd(link, *opening)
    config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none", lifespan="off")
    server = uvicorn.Server(config)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)

    async def listen() -> None:
        async for reply in messages:
            app.take(reply)
        app.cut_off()
        server.should_exit = True

    listening = asyncio.create_task(listen())
    await server.serve([listener])
    listening.cancel()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Until it serves. The service then stops it.
    with asyncio.Runner(loop_factory=uvicorn.Config("").get_loop_factory()) as runner:
        runner.run(_serve(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
