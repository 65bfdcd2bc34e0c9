"""Turns a call in another protocol, which is gRPC, into a request for one of the routes."""

import asyncio
import math
from collections.abc import Callable
from typing import NamedTuple

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trustlora.api.middleware.auth import authorize
from trustlora.api.middleware.limits import BodyLimits
from trustlora.api.middleware.load_shedding import shed_prediction
from trustlora.api.scopes import tenant_named
from trustlora.app import Service
from trustlora.settings import Settings


class HttpRequest(NamedTuple):
    """The request that a message stands for. Its headers are added to the call's own."""

    method: str
    path: str
    headers: dict[str, str]
    body: bytes


class Translation(NamedTuple):
    """How to translate a call's message."""

    translate: Callable[[bytes, Settings], HttpRequest]
    is_prediction: bool = False


class TranslationMiddleware:
    """Applies a scope's `translation` to its body, which is one message.

    Only the message names the route. So that a refusal still costs little, the key is checked
    before that is read, and so is the room for a key's own tenant.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._bodies = BodyLimits(service.settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        translation: Translation | None = scope.get("translation")
        if translation is None:
            return await self._app(scope, receive, send)
        authorize(self._service, scope)
        if translation.is_prediction and (tenant := scope["caller"].tenant):
            _reroute(scope, "POST", f"/v2/models/{tenant}/infer")
            shed_prediction(self._service, scope)
        unread = [await self._translate(translation, scope, receive)]

        async def receive_translated() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_translated, send)

    async def _translate(self, translation: Translation, scope: Scope, receive: Receive) -> Message:
        """Makes the scope that of the message's request, and returns its body."""
        with self._bodies.applied_to(receive, tenant_named(scope), math.inf) as limited_receive:
            message, settings = await limited_receive(), self._service.settings
            request = await asyncio.to_thread(translation.translate, message["body"], settings)
        _reroute(scope, request.method, request.path)
        scope["headers"] += [(key.encode(), text.encode()) for key, text in request.headers.items()]
        return {"type": "http.request", "body": request.body}


def _reroute(scope: Scope, method: str, path: str) -> None:
    scope.update(method=method, path=scope["root_path"] + path)
