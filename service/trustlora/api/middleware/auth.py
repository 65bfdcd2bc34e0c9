"""Applies the rules of access to each request, with the keys that the service holds."""

from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trustlora.api.authorization import check_access, issued_key_digest
from trustlora.api.callers import Caller
from trustlora.app import Service


class AuthMiddleware:
    """Sets the scope's `caller`, and refuses one who may not use the route."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        authorize(self._service, scope)
        # A copy, since the router changes the scope's paths, and so that it does not hold itself.
        authorize_again = scope["authorize"] = partial(authorize, self._service, dict(scope))

        async def receive_while_authorized() -> Message:
            """Checks the key again at the body's end, or a slow body would keep a revoked one."""
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                authorize_again()
            return message

        is_revocable = "caller" in scope and scope["caller"].tenant is not None
        await self._app(scope, receive_while_authorized if is_revocable else receive, send)


def authorize(service: Service, scope: Scope) -> None:
    """Raises if the caller may not use the route. Unless that is open, it sets the `caller`."""
    digest = issued_key_digest(scope)
    key = service.keys.key_for(digest) if digest else None
    check_access(service.settings, scope, Caller(key.scope, key.tenant, key.id) if key else None)
