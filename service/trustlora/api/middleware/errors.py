"""Turns every exception into an error reply."""

import logging

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trustlora.api.errors import error_response, refusal
from trustlora.errors import TrustLoraError

_log = logging.getLogger(__name__)


class ErrorMiddleware:
    """Answers for an error that a route, or a middleware inside this one, has raised."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def noting_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            return await self._app(scope, receive, noting_send)
        except TrustLoraError as error:
            response = refusal(error, scope)
        except ClientDisconnect:
            response = error_response(scope, 400, "disconnected", "The caller has left.")
        except Exception:  # The caller gets a fixed message, and the id that finds this line.
            _log.exception("A request failed.")
            message = "The service failed. Its log has the cause."
            response = error_response(scope, 500, "internal", message)
        if not has_begun:
            await response(scope, receive, send)
