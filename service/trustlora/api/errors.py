"""Every failure leaves as {"error": {"code", "message"}}."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from trustlora import errors
from trustlora.errors import TrustLoraError, describe

_STATUS: dict[type, int] = {
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.StaleRevision: 412,
    errors.TooLarge: 413,
    errors.InvalidInput: 422,
    errors.Overloaded: 429,
    errors.Unavailable: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def _response(
    status: int, code: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    # ASCII-escaped, as a message may quote input that is not valid Unicode.
    body = json.dumps({"error": {"code": code, "message": message}})
    return Response(body, status, headers, "application/json")


def status_of(error: TrustLoraError) -> int:
    return next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)


def defect() -> Response:
    return _response(500, "internal", "The service failed. Its log has the cause.")


def refusal(error: TrustLoraError) -> Response:
    status = status_of(error)
    return _response(status, error.code, str(error), _HEADERS.get(status))


def install_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(TrustLoraError)
    async def expected(_: Request, error: TrustLoraError) -> Response:
        return refusal(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        return refusal(errors.InvalidInput(describe(error.errors())))

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}. See /docs."
        return _response(error.status_code, code, message, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def caller_left(*_: object) -> Response:
        return _response(400, "disconnected", "The caller left before sending the whole body.")

    @app.exception_handler(Exception)
    async def unexpected(*_: object) -> Response:
        # Starlette raises it again afterwards, and the server logs the traceback.
        return defect()
