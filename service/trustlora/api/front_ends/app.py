"""A front end's ASGI application. It never imports torch, so it starts soon and stays small."""

import asyncio
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from trustlora.api.errors import refusal
from trustlora.api.front_ends.messages import Configure, Read, Reply, Write
from trustlora.api.front_ends.predictions import PredictionRoutes
from trustlora.api.front_ends.relay import Relay
from trustlora.api.front_ends.service_client import ServiceClient
from trustlora.errors import Unavailable

_GONE = "The service behind this front end has stopped. Retry shortly."


class FrontEnd:
    """Answers predictions, and relays every other request to the service."""

    def __init__(self, service: ServiceClient, configuration: Configure) -> None:
        self._service = service
        self._predictions = PredictionRoutes(service, configuration)
        self._relay = Relay(service)
        self._under_way: set[asyncio.Task[Any]] = set()
        self._is_cut_off = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._predictions.app if self._predictions.matches(scope) else self._relay
        task, has_begun = asyncio.current_task(), False
        assert task

        async def noting_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        self._under_way.add(task)
        try:
            if not self._is_cut_off:
                return await app(scope, receive, noting_send)
        except asyncio.CancelledError:
            if not self._is_cut_off:
                raise
        finally:
            self._under_way.discard(task)
        if not has_begun:
            await refusal(Unavailable(_GONE), scope)(scope, receive, send)

    def take(self, message: Read | Write | Reply) -> None:
        if isinstance(message, Reply):
            self._service.take(message)
        else:
            self._relay.take(message)

    def cut_off(self) -> None:
        """Answers the requests under way, and any later ones, with 503."""
        self._is_cut_off = True
        for task in self._under_way:
            task.cancel()
