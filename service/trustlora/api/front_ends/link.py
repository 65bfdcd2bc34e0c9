"""The link between the service and a front end: typed messages over a private socket pair.

A message about a request has that request's `number`, which the front end gives it.
"""

import asyncio
import pickle
import socket
import struct
from collections.abc import AsyncIterator
from typing import Generic, NamedTuple, Self, TypeVar

from starlette.types import Message, Scope

from trustlora.errors import TrustLoraError
from trustlora.settings import Settings

_LENGTH = struct.Struct("Q")
_BUFFER_BYTES = 8 << 20


class Configure(NamedTuple):
    """The first message to a front end."""

    settings: Settings
    inspects_jpegs: bool
    """Whether to mark the JPEGs that the device can decode."""


class Stop(NamedTuple):
    """Tells a front end to serve on for so long, and then finish its requests and exit."""

    drain_seconds: int


class Read(NamedTuple):
    """Asks for the next part of a request's body."""

    number: int


class ReadImages(NamedTuple):
    """Asks for a request's whole body, parsed as images."""

    number: int
    owner: str
    deadline: float
    """On the monotonic clock, which the processes share."""


class Write(NamedTuple):
    """ASGI messages of a reply. Unless they are the last, `Written` answers them."""

    number: int
    messages: list[Message]
    is_last: bool


class Begin(NamedTuple):
    """A new request, of whose body nothing has been read."""

    number: int
    scope: Scope


class Received(NamedTuple):
    """The answer to `Read` or `ReadImages`, or the news that the caller has left."""

    number: int
    outcome: Message | list[bytes | TrustLoraError] | Exception


class Written(NamedTuple):
    """Says that the caller's connection has room for more of a reply."""

    number: int


ToFrontEnd = Configure | Stop | Read | ReadImages | Write
ToService = Begin | Received | Written

_Sent = TypeVar("_Sent", ToFrontEnd, ToService)
_Taken = TypeVar("_Taken", ToFrontEnd, ToService)


class Link(Generic[_Sent, _Taken]):
    """One end of the link. All that is sent in one turn of the event loop goes in one write."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._unsent: list[_Sent] = []

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end, limit=_BUFFER_BYTES))

    def send(self, message: _Sent) -> None:
        """Queues a message without waiting. It is part of a request that is held anyway."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(message)

    async def messages(self) -> AsyncIterator[_Taken]:
        """Yields what arrives, until the other side is gone."""
        try:
            while True:
                (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
                for message in pickle.loads(await self._reader.readexactly(length)):
                    yield message
        except (asyncio.IncompleteReadError, ConnectionError):
            self._writer.close()

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        if not self._writer.is_closing():
            content = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._writer.writelines([_LENGTH.pack(len(content)), content])
