"""The service's pool of front ends."""

import asyncio
import logging
import socket
import subprocess
import sys

from starlette.types import ASGIApp, Scope

from trustlora.api.front_ends.link import Begin, Configure, Link, Stop, ToFrontEnd, ToService
from trustlora.api.front_ends.remote_request import RemoteRequest
from trustlora.app import Service

_RESTART_SECONDS = 1

_log = logging.getLogger(__name__)


class FrontEndPool:
    """Keeps `--front-ends` processes running, and runs their requests through the application."""

    def __init__(self, app: ASGIApp, service: Service, listener: socket.socket) -> None:
        self._app = app
        self._service = service
        self._listener = listener
        self._links: set[Link[ToFrontEnd, ToService]] = set()
        self._supervisors: list[asyncio.Task[None]] = []
        self._stop: Stop | None = None

    def start(self) -> None:
        count = self._service.settings.front_ends
        self._supervisors = [asyncio.create_task(self._supervise()) for _ in range(count)]

    async def stop(self, drain_seconds: int) -> None:
        """Returns once every front end has drained and exited."""
        self._stop = Stop(drain_seconds)
        self._listener.close()
        for link in self._links:
            link.send(self._stop)
        await asyncio.gather(*self._supervisors)

    async def _supervise(self) -> None:
        while not self._stop:
            ours, theirs = socket.socketpair()
            with theirs:
                descriptors = self._listener.fileno(), theirs.fileno()
                command = [sys.executable, "-P", "-m", "trustlora.api.front_ends"]
                process = subprocess.Popen([*command, *map(str, descriptors)], pass_fds=descriptors)
            self._links.add(link := await Link[ToFrontEnd, ToService].over(ours))
            link.send(Configure(self._service.settings, self._service.runtime.decoder == "device"))
            if self._stop:
                link.send(self._stop)
            await self._serve(link)
            self._links.discard(link)
            code = await asyncio.to_thread(process.wait)
            await asyncio.sleep(0 if self._stop else _RESTART_SECONDS)
            if not self._stop:
                _log.error("A front end stopped with the code %s, and is started again.", code)

    async def _serve(self, link: Link[ToFrontEnd, ToService]) -> None:
        requests: dict[int, tuple[RemoteRequest, asyncio.Task[None]]] = {}

        async def answer(number: int, scope: Scope, request: RemoteRequest) -> None:
            try:
                await self._app({**scope, "front_end": request}, request.receive, request.send)
            finally:
                request.end()
                del requests[number]
                body = "parsed" if request.is_parsed else "relayed"
                self._service.metrics.front_end_requests.labels(body).inc()

        async for message in link.messages():
            if isinstance(message, Begin):
                request = RemoteRequest(link, message.number)
                requests[message.number] = request, asyncio.create_task(answer(*message, request))
            elif message.number in requests:
                requests[message.number][0].take(message)
        for request, _ in requests.values():
            request.cut_off()
        await asyncio.gather(*(task for _, task in requests.values()), return_exceptions=True)
