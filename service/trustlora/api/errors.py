"""Error replies: {"error": {"code", "message"}}, or under /v2 as {"error": message}."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from trustlora import errors
from trustlora.api.scopes import route_path
from trustlora.errors import TrustLoraError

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


def error_response(
    scope: Scope,
    status: int,
    code: str,
    message: str,
    headers: Mapping[str, str] | None = None,
    **details: Any,
) -> Response:
    is_v2 = f"{route_path(scope)}/".startswith("/v2/")
    # ASCII-escaped, as a message may quote input that is not valid Unicode.
    body = json.dumps({"error": message if is_v2 else {"code": code, "message": message}} | details)
    return Response(body, status, headers, "application/json")


def refusal(error: TrustLoraError, scope: Scope) -> Response:
    status = next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)
    headers = _HEADERS.get(status)
    if isinstance(error, errors.Overloaded):
        headers = {"Retry-After": str(error.retry_after)}
    return error_response(scope, status, error.code, str(error), headers, **error.details)
