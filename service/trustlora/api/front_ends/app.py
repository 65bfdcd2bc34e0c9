"""A front end's ASGI application. It never imports torch, so it starts soon and stays small."""

import asyncio
import itertools
from contextlib import ExitStack

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from trustlora.api.bodies import read_images
from trustlora.api.errors import refusal
from trustlora.api.front_ends.link import (
    Begin,
    Configure,
    Link,
    Read,
    ReadImages,
    Received,
    ToFrontEnd,
    ToService,
    Write,
    Written,
)
from trustlora.api.middleware.limits import BodyLimits
from trustlora.errors import TrustLoraError, Unavailable
from trustlora.images.plain_jpeg import as_plain_jpeg

_GONE = "The service behind this front end has stopped. Retry shortly."


class FrontEnd:
    """Hands each request to the service, and then reads and writes as the service says.

    It decides nothing itself, so it reads no body of a request that the service refuses.
    """

    def __init__(self, link: Link[ToService, ToFrontEnd], configuration: Configure) -> None:
        self._link = link
        self._settings, self._inspects_jpegs = configuration
        self._bodies = BodyLimits(self._settings)
        self._numbers = itertools.count()
        self._orders: dict[int, asyncio.Queue[Read | ReadImages | Write | None]] = {}
        """By request. None says that the service is gone."""
        self._is_cut_off = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        number, reading, has_begun = next(self._numbers), None, False
        orders = self._orders[number] = asyncio.Queue()
        self._link.send(Begin(number, scope))
        with ExitStack() as held:
            held.callback(self._orders.pop, number)
            held.callback(lambda: reading and reading.cancel())
            while not self._is_cut_off and (order := await orders.get()):
                if not isinstance(order, Write):
                    # In a task, since the service may answer without waiting for a slow body.
                    reading = asyncio.create_task(self._read(order, scope, receive, held))
                    continue
                has_begun = True
                for message in order.messages:
                    await send(message)
                if order.is_last:
                    return
                self._link.send(Written(number))
        if not has_begun:
            await refusal(Unavailable(_GONE), scope)(scope, receive, send)

    def take(self, order: Read | ReadImages | Write) -> None:
        if orders := self._orders.get(order.number):
            orders.put_nowait(order)

    def cut_off(self) -> None:
        self._is_cut_off = True
        for orders in self._orders.values():
            orders.put_nowait(None)

    async def _read(
        self, order: Read | ReadImages, scope: Scope, receive: Receive, held: ExitStack
    ) -> None:
        """Sends what the service asked for, and after a body's end waits for the caller to go."""
        number, end = order.number, {"type": "http.request"}
        if isinstance(order, Read):
            end = dict(await receive())
        else:
            limited = self._bodies.applied_to(receive, order.owner, order.deadline)
            request = Request(scope, held.enter_context(limited))
            try:
                files = await read_images(request, self._settings)
            except (TrustLoraError, ClientDisconnect) as error:
                return self._link.send(Received(number, error))
            except Exception as error:  # A defect, which the service logs. It may not be picklable.
                return self._link.send(Received(number, RuntimeError(f"In a front end: {error!r}")))
            self._link.send(Received(number, list(map(self._inspected, files))))
        self._link.send(Received(number, end))
        if not end.get("more_body"):
            self._link.send(Received(number, await receive()))

    def _inspected(self, file: bytes | TrustLoraError) -> bytes | TrustLoraError:
        if self._inspects_jpegs and isinstance(file, bytes):
            return as_plain_jpeg(file, self._settings.max_image_pixels) or file
        return file
