"""Authentication and authorization. With no admin key, programs on this machine are admins."""

import secrets
from functools import lru_cache, partial
from urllib.parse import urlsplit

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trustlora.api.callers import Caller, is_open
from trustlora.api.scopes import route_path
from trustlora.app import Service
from trustlora.errors import Forbidden, Unauthorized
from trustlora.settings import is_loopback
from trustlora.tenants.keys import KEY_PREFIX

_ANYONE = Caller("admin")
_ADMIN = Caller("admin", key_id="admin")
_SCRAPER = Caller("metrics", key_id="metrics")


class AuthMiddleware:
    """Sets the scope's `caller`, and refuses one who may not use the route."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _authorize(self._service, scope)
        # A copy, since the router changes the scope's paths, and so that it does not hold itself.
        authorize = scope["authorize"] = partial(_authorize, self._service, dict(scope))

        async def receive_while_authorized() -> Message:
            """Checks the key again at the body's end, or a slow body would keep a revoked one."""
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                authorize()
            return message

        is_revocable = scope.get("caller", _ANYONE).tenant is not None
        await self._app(scope, receive_while_authorized if is_revocable else receive, send)


def _authorize(service: Service, scope: Scope) -> None:
    path, headers = route_path(scope), Headers(scope=scope)
    if service.settings.admin_key is None:
        _check_local(headers)
    if not is_open(path):
        caller = scope["caller"] = _identify(service, headers.get("authorization", ""))
        caller.check(scope["method"], path, headers.get("x-tenant"))


def _identify(service: Service, authorization: str) -> Caller:
    scheme, _, text = authorization.partition(" ")
    given = text.strip(" \t").encode("latin-1") if scheme.lower() == "bearer" else b""
    if _is_key(given, service.settings.admin_key):
        return _ADMIN
    if _is_key(given, service.settings.metrics_key):
        return _SCRAPER
    # An issued key binds its holder with no admin key too, so that it can be tried out locally.
    if given.startswith(KEY_PREFIX.encode()):
        if key := service.keys.key_for(given):
            return Caller(key.scope, key.tenant, key.id)
    elif service.settings.admin_key is None:
        return _ANYONE
    raise Unauthorized("The key is missing, wrong or revoked. Send `Authorization: Bearer KEY`.")


def _is_key(given: bytes, key: SecretStr | None) -> bool:
    return key is not None and secrets.compare_digest(given, key.get_secret_value().encode())


@lru_cache(maxsize=16)
def _is_local(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _check_local(headers: Headers) -> None:
    """Refuses a web page, which can reach loopback through its visitor's browser."""
    host = headers.get("host", "localhost")
    if not _is_local(host):
        raise Forbidden(
            f"The Host {host[:80]!r} is not loopback. Use 127.0.0.1, or set TRUSTLORA_ADMIN_KEY."
        )
    origin = headers.get("origin")
    if origin is not None and origin != f"http://{host}":
        raise Forbidden(
            f"The Origin {origin[:80]!r} is foreign, and no TRUSTLORA_ADMIN_KEY is set."
        )
