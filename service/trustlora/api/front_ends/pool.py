"""The service's pool of front ends."""

import asyncio
import logging
import os
import socket
import subprocess
import sys

from starlette.types import ASGIApp

from trustlora.api.front_ends.arena import ArenaReader, arena_file
from trustlora.api.front_ends.link import Link
from trustlora.api.front_ends.messages import (
    Begin,
    Configure,
    Received,
    Stop,
    ToFrontEnd,
    ToService,
    Written,
)
from trustlora.api.front_ends.prediction_host import PredictionHost
from trustlora.api.front_ends.remote_request import RemoteRequests
from trustlora.app import Service
from trustlora.cores import front_ends_for, usable_cores

_RESTART_SECONDS = 1
# A front end's products are small, and each BLAS would start a thread for every core.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

_log = logging.getLogger(__name__)


class FrontEndPool:
    """Keeps `--front-ends` processes running, and serves what they ask for."""

    def __init__(self, app: ASGIApp, service: Service, listener: socket.socket) -> None:
        wanted = service.settings.front_ends
        self.count = front_ends_for(service.device_type) if wanted == "auto" else wanted
        self._app = app
        self._service = service
        self._listener = listener
        self._links: set[Link[ToFrontEnd, ToService]] = set()
        self._supervisors: list[asyncio.Task[None]] = []
        self._stop: Stop | None = None

    def start(self) -> None:
        if not self.count:
            return
        service = self._service
        # The service keeps half of the budget, for outsized images, rare requests and gRPC.
        half = service.settings.max_decoding_pixels // 2
        service.decoder.set_budget(half)
        shares = max(usable_cores() // self.count, 1), half // self.count
        configuration = Configure(service.settings, service.signer.secret, *shares)
        self._supervisors = [
            asyncio.create_task(self._supervise(configuration)) for _ in range(self.count)
        ]

    async def stop(self, drain_seconds: int) -> None:
        """Returns once every front end has drained and exited."""
        self._stop = Stop(drain_seconds)
        self._listener.close()
        for link in self._links:
            link.send(self._stop)
        await asyncio.gather(*self._supervisors)

    async def _supervise(self, configuration: Configure) -> None:
        while not self._stop:
            ours, theirs = socket.socketpair()
            # Each process gets a new arena, since the device may still read a dead one's.
            with theirs, arena_file() as file:
                arena = ArenaReader(file.fileno())
                descriptors = self._listener.fileno(), theirs.fileno(), file.fileno()
                command = [sys.executable, "-P", "-m", "trustlora.api.front_ends"]
                process = subprocess.Popen(
                    [*command, *map(str, descriptors)],
                    pass_fds=descriptors,
                    env=os.environ | _ONE_THREAD,
                )
            await self._serve(ours, arena, configuration)
            arena.close()
            code = await asyncio.to_thread(process.wait)
            await asyncio.sleep(0 if self._stop else _RESTART_SECONDS)
            if not self._stop:
                _log.error(
                    "Front end %d stopped with the code %s, and is started again.",
                    process.pid,
                    code,
                )

    async def _serve(
        self, end: socket.socket, arena: ArenaReader, configuration: Configure
    ) -> None:
        link = Link[ToFrontEnd, ToService]()
        relayed = RemoteRequests(self._app, link, arena, self._service.metrics)
        predictions = PredictionHost(self._service, link, arena)

        def take(message: ToService) -> None:
            if isinstance(message, (Begin, Received, Written)):
                relayed.take(message)
            else:
                predictions.take(message)

        await link.open(end, take)
        self._links.add(link)
        link.send(configuration)
        if self._stop:
            link.send(self._stop)
        await link.closed
        self._links.discard(link)
        predictions.cut_off()
        await relayed.cut_off()
