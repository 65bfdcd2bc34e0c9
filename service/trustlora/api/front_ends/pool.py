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

from starlette.types import Scope

from trustlora.api.draining import DrainingServer
from trustlora.api.errors import CALLER_LEFT, status_of
from trustlora.api.front_ends.link import Ask, Cancel, Link, Reply, Stop
from trustlora.api.middleware.auth import admit
from trustlora.api.middleware.limits import until
from trustlora.api.middleware.observability import observe
from trustlora.api.predictions import NO_QUERY, check_room, predict_for, tenant_named
from trustlora.app import Service
from trustlora.errors import TrustLoraError
from trustlora.logs import request_id

_RESTART_SECONDS = 1
_ROUTE = "/v1/predict"

_log = logging.getLogger(__name__)


class ServerWithFrontEnds(DrainingServer):
    """It listens on a private socket itself, for the requests that they pass on."""

    def __init__(self, service: Service, listener: socket.socket) -> None:
        super().__init__(service)
        self._listener = listener
        self._links: set[Link] = set()
        self._keepers: list[asyncio.Task[None]] = []
        self._stop: Stop | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets is not None
        for _ in range(self.service.settings.front_ends):
            self._keepers.append(asyncio.create_task(self._keep_one(sockets[0].getsockname())))

    async def stop_helpers(self) -> None:
        """They do the draining, and need the service for it."""
        self._stop, self.config.timeout_lame_duck = Stop(self.config.timeout_lame_duck), 0
        self._listener.close()
        for link in self._links:
            link.send(self._stop)
        await asyncio.gather(*self._keepers)

    async def _keep_one(self, private_socket: str) -> None:
        while not self.should_exit:
            ours, theirs = socket.socketpair()
            with theirs:
                descriptors = self._listener.fileno(), theirs.fileno()
                command = [sys.executable, "-P", "-m", "trustlora.api.front_ends"]
                process = subprocess.Popen([*command, *map(str, descriptors)], pass_fds=descriptors)
            self._links.add(link := await Link.over(ours))
            sniffs = self.service.predictor.decoder.name == "device"
            link.send((self.service.settings, private_socket, sniffs))
            if self._stop:
                link.send(self._stop)
            await self._answer_all(link)
            self._links.discard(link)
            code = await asyncio.to_thread(process.wait)
            await asyncio.sleep(_RESTART_SECONDS * (not self.should_exit))
            if not self.should_exit:
                _log.error("A front end stopped with the code %s, and is started again.", code)

    async def _answer_all(self, link: Link) -> None:
        tasks: dict[int, asyncio.Task[None]] = {}

        def begin(ask: Ask) -> None:
            tasks[ask.number] = asyncio.create_task(self._answer(link, ask))
            tasks[ask.number].add_done_callback(lambda _: tasks.pop(ask.number))

        async for message in link.messages():
            if not isinstance(message, Cancel):
                begin(message)
            elif task := tasks.get(message.number):
                task.cancel()
        for task in tasks.values():
            task.cancel()

    async def _answer(self, link: Link, ask: Ask) -> None:
        begun, status = time.perf_counter() - ask.seconds_so_far, CALLER_LEFT
        scope = {"type": "http", "method": "POST", "path": _ROUTE, "headers": ask.credentials}
        outcome: bytes | TrustLoraError | None = None
        request_id.set(ask.request_id)
        try:
            outcome, status = await self._predict(scope, ask), 200
        except TrustLoraError as error:
            outcome, status = error.with_traceback(None), status_of(error)
        except Exception:  # The caller gets a fixed message.
            _log.exception("A request failed.")
            status = 500
        finally:
            observe(self.service, scope, _ROUTE, status, time.perf_counter() - begun)
        link.send(Reply(ask.number, outcome))

    async def _predict(self, scope: Scope, ask: Ask) -> bytes:
        admit(self.service, scope)
        check_room(self.service, scope, name := tenant_named(scope))
        if isinstance(ask.files, TrustLoraError):
            raise ask.files
        async with until(ask.deadline):
            return (await predict_for(self.service, name, ask.files, NO_QUERY)).as_json()
