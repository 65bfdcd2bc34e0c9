"""Front ends: processes that take HTTP's work off the one that feeds the device.

They share the listening socket. Tenants, monitoring and the queue stay in the service, so every
caller sees one state, whichever front end it reaches.
"""

import asyncio
import logging
import socket
import subprocess
import sys
import time

import uvicorn

from trustlora.api.errors import status_of
from trustlora.api.front_ends.link import Ask, Link, Reply
from trustlora.api.predictions import NO_QUERY, reply_to
from trustlora.errors import TrustLoraError
from trustlora.serving.service import Service

_RESTART_SECONDS = 1

_log = logging.getLogger(__name__)


class ServerWithFrontEnds(uvicorn.Server):
    """It listens on a private socket itself, for the requests that they pass on."""

    def __init__(self, config: uvicorn.Config, service: Service, listener: socket.socket) -> None:
        super().__init__(config)
        self._service = service
        self._listener = listener
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._keepers: list[asyncio.Task[None]] = []
        self._answering: set[asyncio.Task[None]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets is not None
        for _ in range(self._service.settings.front_ends):
            self._keepers.append(asyncio.create_task(self._keep_one(sockets[0].getsockname())))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """They finish their requests first, for which they need the service."""
        self._listener.close()
        for process in self._processes:
            process.terminate()
        await asyncio.gather(*self._keepers)
        await super().shutdown(sockets)

    async def _keep_one(self, private_socket: str) -> None:
        while not self.should_exit:
            ours, theirs = socket.socketpair()
            with theirs:
                descriptors = self._listener.fileno(), theirs.fileno()
                command = [
                    sys.executable,
                    "-P",
                    "-m",
                    "trustlora.api.front_ends",
                    *map(str, descriptors),
                ]
                self._processes.add(process := subprocess.Popen(command, pass_fds=descriptors))
            link = await Link.over(ours)
            link.send(
                (
                    self._service.settings,
                    private_socket,
                    self._service.predictor.decoder.name == "device",
                )
            )
            async for ask in link.messages():
                self._answering.add(task := asyncio.create_task(self._answer(link, ask)))
                task.add_done_callback(self._answering.discard)
            code = await asyncio.to_thread(process.wait)
            self._processes.discard(process)
            await asyncio.sleep(_RESTART_SECONDS * (not self.should_exit))
            if not self.should_exit:
                _log.error("A front end stopped with the code %s, and is started again.", code)

    async def _answer(self, link: Link, ask: Ask) -> None:
        begun = time.perf_counter() - ask.seconds_so_far
        outcome: bytes | TrustLoraError | None = None
        try:
            if isinstance(ask.files, TrustLoraError):
                raise ask.files
            outcome, status = await reply_to(self._service, ask.tenant, ask.files, NO_QUERY), 200
        except TrustLoraError as error:
            outcome, status = error, status_of(error)
        except Exception:  # The caller gets a fixed message.
            _log.exception("A prediction failed.")
            status = 500
        link.send(Reply(ask.number, outcome))
        self._service.metrics.observe_request("/v1/predict", status, time.perf_counter() - begun)
