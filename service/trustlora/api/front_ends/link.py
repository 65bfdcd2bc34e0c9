"""The link between the service and a front end: pickled named tuples over a socket pair."""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_LENGTH = struct.Struct("Q")

_Sent = TypeVar("_Sent", bound=tuple[Any, ...])
_Taken = TypeVar("_Taken", bound=tuple[Any, ...])


class Link(asyncio.Protocol, Generic[_Sent, _Taken]):
    """One end of the link. All that is sent in one turn of the event loop goes in one write."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        """Done once the other side is gone."""
        self._take: Callable[[_Taken], None] | None = None
        self._transport: asyncio.WriteTransport | None = None
        self._unread = bytearray()
        self._unsent: list[_Sent] = []

    async def open(self, end: socket.socket, take: Callable[[_Taken], None]) -> None:
        """From now on `take` gets each message that arrives, in order."""
        self._take = take
        await self._loop.create_unix_connection(lambda: self, sock=end)

    def send(self, message: _Sent) -> None:
        """Queues a message without waiting. It is part of a request that is held anyway."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self._take = self._transport = None
        if not self.closed.done():
            self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while self._take and len(unread) >= _LENGTH.size:
            if len(unread) < (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
                return
            messages = pickle.loads(unread[_LENGTH.size : end])
            del unread[:end]
            for kind, fields in messages:
                self._take(tuple.__new__(kind, fields))

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        if self._transport and not self._transport.is_closing():
            # A named tuple takes several times as long to pickle as its class and a plain one.
            plain = [(type(message), tuple(message)) for message in messages]
            content = pickle.dumps(plain, pickle.HIGHEST_PROTOCOL)
            self._transport.write(_LENGTH.pack(len(content)) + content)
