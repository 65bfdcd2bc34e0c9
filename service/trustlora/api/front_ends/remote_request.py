"""The service's side of a request whose connection a front end holds."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Message, Scope

from trustlora.api.front_ends import link
from trustlora.errors import TrustLoraError

_DISCONNECT: Message = {"type": "http.disconnect"}


class RemoteRequest:
    """ASGI's `receive` and `send` over the link, so that the application runs unchanged."""

    def __init__(self, front_end: link.Link[link.ToFrontEnd, link.ToService], number: int) -> None:
        self.is_parsed = False
        """Whether the front end was asked to parse the body."""
        self._front_end = front_end
        self._number = number
        self._received: asyncio.Queue[link.Received] = asyncio.Queue()
        self._written = asyncio.Event()
        self._unsent: list[Message] = []
        self._has_more_body = True
        self._is_answered = self._is_cut_off = False

    async def receive(self) -> Message:
        if self._has_more_body:
            self._front_end.send(link.Read(self._number))
        message = (await self._received.get()).outcome
        assert isinstance(message, dict)
        if message == _DISCONNECT:  # Every later call must hear of it too.
            self.take(link.Received(self._number, message))
        self._has_more_body = message.get("more_body", False)
        return message

    async def read_images(self, scope: Scope) -> list[bytes | TrustLoraError]:
        """The images of the body, which the front end reads. `receive` then gives only its end."""
        self._front_end.send(link.ReadImages(self._number, scope["owner"], scope["deadline"]))
        self._has_more_body, self.is_parsed = False, True
        outcome = (await self._received.get()).outcome
        if not isinstance(outcome, list):
            raise outcome if isinstance(outcome, Exception) else ClientDisconnect
        return outcome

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

    def take(self, message: link.Received | link.Written) -> None:
        if isinstance(message, link.Received):
            self._received.put_nowait(message)
        else:
            self._written.set()

    def cut_off(self) -> None:
        """Tells the application that the caller has left, since the front end has died."""
        self._is_cut_off = True
        self.take(link.Received(self._number, _DISCONNECT))
        self.take(link.Written(self._number))

    def _flush(self, *, is_last: bool) -> None:
        self._front_end.send(link.Write(self._number, self._unsent, is_last))
        self._unsent = []
