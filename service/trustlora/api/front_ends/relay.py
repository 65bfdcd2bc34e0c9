"""A front end's relay, for the requests that the service's own application answers."""

import asyncio

from starlette.types import Receive, Scope, Send

from trustlora.api.front_ends.arena import Parcel
from trustlora.api.front_ends.messages import Begin, Read, Received, Write, Written
from trustlora.api.front_ends.service_client import ServiceClient


class Relay:
    """Hands a request to the service, and then reads and writes as the service says.

    It decides nothing itself, so it reads no body of a request that the service refuses.
    """

    def __init__(self, service: ServiceClient) -> None:
        self._service = service
        self._orders: dict[int, asyncio.Queue[Read | Write]] = {}
        self._parts: dict[int, Parcel] = {}
        """By request: the latest part of its body, which the service may not have copied yet."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        number, reading = self._service.next_number(), None
        orders = self._orders[number] = asyncio.Queue()
        self._service.send(Begin(number, scope))
        try:
            while True:
                if isinstance(order := await orders.get(), Read):
                    # In a task, since the service may answer without waiting for a slow body.
                    reading = asyncio.create_task(self._read(number, receive))
                    continue
                for message in order.messages:
                    await send(message)
                if order.is_last:
                    return
                self._service.send(Written(number))
        finally:
            del self._orders[number]
            self._free(number)
            if reading:
                reading.cancel()

    def take(self, order: Read | Write) -> None:
        if orders := self._orders.get(order.number):
            orders.put_nowait(order)

    async def _read(self, number: int, receive: Receive) -> None:
        """Sends the body's next part, and after its last waits for the caller to go."""
        message, part = dict(await receive()), None
        if message.get("body"):
            self._free(number)
            part = self._parts[number] = self._service.arena.put([message.pop("body")])
        self._service.send(Received(number, message, part))
        if not message.get("more_body"):
            self._service.send(Received(number, await receive()))

    def _free(self, number: int) -> None:
        if part := self._parts.pop(number, None):
            self._service.arena.free(part)
