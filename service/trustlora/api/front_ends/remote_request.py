"""The service's side of the requests that a front end relays."""

import asyncio

from starlette.types import ASGIApp, Message, Scope

from trustlora.api.front_ends.arena import ArenaReader
from trustlora.api.front_ends.link import Link
from trustlora.api.front_ends.messages import (
    Begin,
    Read,
    Received,
    ToFrontEnd,
    ToService,
    Write,
    Written,
)
from trustlora.monitoring.metrics import Metrics

_DISCONNECT: Message = {"type": "http.disconnect"}


class RemoteRequest:
    """ASGI's `receive` and `send` over the link, so that the application runs unchanged."""

    def __init__(self, front_end: Link[ToFrontEnd, ToService], number: int) -> None:
        self._front_end = front_end
        self._number = number
        self._received: asyncio.Queue[Message] = asyncio.Queue()
        self._written = asyncio.Event()
        self._unsent: list[Message] = []
        self._has_more_body = True
        self._is_answered = self._is_cut_off = False

    async def receive(self) -> Message:
        if self._has_more_body:
            self._front_end.send(Read(self._number))
        message = await self._received.get()
        if message == _DISCONNECT:  # Every later call must hear of it too.
            self.take_received(message)
        self._has_more_body = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        self._unsent.append(message)
        if message.get("more_body"):
            self._written.clear()
            self._flush(is_last=False)
            if not self._is_cut_off:
                await self._written.wait()
        elif message["type"] != "http.response.start":
            self.end()

    def end(self) -> None:
        """Ends the reply, complete or not."""
        if not self._is_answered:
            self._is_answered = True
            self._flush(is_last=True)

    def take_received(self, message: Message) -> None:
        self._received.put_nowait(message)

    def take_written(self) -> None:
        self._written.set()

    def cut_off(self) -> None:
        """Tells the application that the caller has left, since the front end has died."""
        self._is_cut_off = True
        self.take_received(_DISCONNECT)
        self.take_written()

    def _flush(self, *, is_last: bool) -> None:
        self._front_end.send(Write(self._number, self._unsent, is_last))
        self._unsent = []


class RemoteRequests:
    """Runs one front end's relayed requests through the application, each in a task."""

    def __init__(
        self, app: ASGIApp, link: Link[ToFrontEnd, ToService], arena: ArenaReader, metrics: Metrics
    ) -> None:
        self._app = app
        self._link = link
        self._arena = arena
        self._relayed = metrics.front_end_requests.labels("relayed")
        self._requests: dict[int, tuple[RemoteRequest, asyncio.Task[None]]] = {}

    def take(self, message: Begin | Received | Written) -> None:
        if isinstance(message, Begin):
            request = RemoteRequest(self._link, message.number)
            task = asyncio.create_task(self._answer(*message, request))
            self._requests[message.number] = request, task
        elif known := self._requests.get(message.number):
            if isinstance(message, Written):
                return known[0].take_written()
            if message.body:
                (message.message["body"],) = self._arena.copies(message.body)
            known[0].take_received(message.message)

    async def cut_off(self) -> None:
        """Returns once the requests of a front end that has died have ended."""
        for request, _ in self._requests.values():
            request.cut_off()
        await asyncio.gather(*(t for _, t in self._requests.values()), return_exceptions=True)

    async def _answer(self, number: int, scope: Scope, request: RemoteRequest) -> None:
        try:
            await self._app(scope, request.receive, request.send)
        finally:
            request.end()
            del self._requests[number]
            self._relayed.inc()
