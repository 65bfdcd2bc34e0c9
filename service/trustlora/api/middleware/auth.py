"""Turns a request's key into its caller. With no admin key, programs on this machine are admins."""

import secrets
from collections import Counter
from functools import lru_cache
from urllib.parse import urlsplit

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trustlora.api.callers import Caller, is_open
from trustlora.api.errors import refusal
from trustlora.api.scopes import route_path
from trustlora.app import Service
from trustlora.errors import Forbidden, Overloaded, TrustLoraError, Unauthorized
from trustlora.settings import is_loopback
from trustlora.tenants.keys import KEY_PREFIX

_PREDICTIONS = ("/v1/predict", "/v2")
_ANYONE = Caller("admin")
_ADMIN = Caller("admin", key_id="admin")
_SCRAPER = Caller("metrics", key_id="metrics")


class AuthMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._calls: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                admit(self._service, scope)
        except TrustLoraError as error:
            return await refusal(error, scope)(scope, receive, send)
        if not (tenant := scope.get("caller", _ANYONE).tenant):
            return await self._app(scope, receive, send)

        async def receive_while_admitted() -> Message:
            """A slow body must not keep a revoked key alive."""
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                admit(self._service, scope)
            return message

        if route_path(scope).startswith(_PREDICTIONS):
            return await self._app(scope, receive_while_admitted, send)
        # The other routes share one pool of threads, which a tenant must not be able to fill.
        if self._calls[tenant] >= (most := self._service.settings.max_tenant_calls):
            busy = Overloaded(
                f"The tenant {tenant} has {most} calls under way, besides predictions. "
                "Retry shortly, or raise --max-tenant-calls."
            )
            return await refusal(busy, scope)(scope, receive, send)
        self._calls[tenant] += 1
        try:
            await self._app(scope, receive_while_admitted, send)
        finally:
            self._calls -= Counter([tenant])


def admit(service: Service, scope: Scope) -> None:
    """Sets the scope's `caller`, except on an open path."""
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
        if key := service.grants.key_for(given):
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
    """A web page can reach loopback through its visitor's browser, but not with these headers."""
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
