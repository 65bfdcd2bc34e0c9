"""Messages between the service and a front end, over a socket pair that only the two hold."""

import asyncio
import pickle
import socket
import struct
from collections.abc import AsyncIterator
from typing import Any, NamedTuple, Self

from trustlora.errors import TrustLoraError

_LENGTH = struct.Struct("Q")
_BUFFER_BYTES = 8 << 20


Credentials = tuple[tuple[bytes, bytes], ...]
"""The headers that say who is calling, and for which tenant."""


class Ask(NamedTuple):
    number: int
    request_id: str
    credentials: Credentials
    files: list[bytes | TrustLoraError] | TrustLoraError
    """Or why the front end refuses the request, so that the service counts that too."""
    deadline: float
    """On the monotonic clock, which the processes share."""
    seconds_so_far: float


class Cancel(NamedTuple):
    number: int


class Stop(NamedTuple):
    drain_seconds: int


class Reply(NamedTuple):
    number: int
    outcome: bytes | TrustLoraError | None
    """None after a defect, which the service has logged."""


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end, limit=_BUFFER_BYTES))

    def send(self, message: object) -> None:
        """It does not wait. Each message is a request's or a reply's, which is held anyway."""
        if not self._writer.is_closing():
            content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._writer.writelines([_LENGTH.pack(len(content)), content])

    async def messages(self) -> AsyncIterator[Any]:
        """Until the other side is gone."""
        try:
            while True:
                (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
                yield pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            self._writer.close()
