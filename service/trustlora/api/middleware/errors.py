"""Turns every exception into an error reply."""

import logging
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trustlora.api.errors import error_response, refusal
from trustlora.errors import InvalidInput, TrustLoraError, describe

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


def replace_default_handlers(app: FastAPI) -> None:
    """Gives the errors that FastAPI answers by itself the same form as ours."""

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return refusal(InvalidInput(describe(error.errors())), request.scope)

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}. See /docs."
        return error_response(request.scope, error.status_code, code, message, error.headers)
