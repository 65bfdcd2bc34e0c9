"""Every failure leaves as {"error": {"code", "message"}}, or under /v2 as {"error": message}."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from trustlora import errors
from trustlora.api.scopes import route_path
from trustlora.errors import TrustLoraError, describe

CALLER_LEFT = 400
_STATUS: dict[type, int] = {
    errors.MissingBody: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.SlowBody: 408,
    errors.Conflict: 409,
    errors.StaleRevision: 412,
    errors.TooLarge: 413,
    errors.InvalidInput: 422,
    errors.Overloaded: 429,
    errors.Unavailable: 503,
    errors.DeadlineExceeded: 504,
}
_CLOSE = {"Connection": "close"}
_HEADERS = {400: _CLOSE, 401: {"WWW-Authenticate": "Bearer"}, 408: _CLOSE}


def _response(
    scope: Scope, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    is_v2 = f"{route_path(scope)}/".startswith("/v2/")
    # ASCII-escaped, as a message may quote input that is not valid Unicode.
    body = json.dumps({"error": message if is_v2 else {"code": code, "message": message}})
    return Response(body, status, headers, "application/json")


def status_of(error: TrustLoraError) -> int:
    return next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)


def defect(scope: Scope) -> Response:
    return _response(scope, 500, "internal", "The service failed. Its log has the cause.")


def refusal(error: TrustLoraError, scope: Scope) -> Response:
    status = status_of(error)
    headers = _HEADERS.get(status)
    if isinstance(error, errors.Overloaded):
        headers = {"Retry-After": str(error.retry_after)}
    return _response(scope, status, error.code, str(error), headers)


def install_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(TrustLoraError)
    async def expected(request: Request, error: TrustLoraError) -> Response:
        return refusal(error, request.scope)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return refusal(errors.InvalidInput(describe(error.errors())), request.scope)

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}. See /docs."
        return _response(request.scope, error.status_code, code, message, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def caller_left(request: Request, _: ClientDisconnect) -> Response:
        return _response(request.scope, CALLER_LEFT, "disconnected", "The caller has left.")
