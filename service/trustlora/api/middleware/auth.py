"""Authentication and authorization. With no admin key, programs on this machine are admins."""

import secrets
from functools import lru_cache, partial
from urllib.parse import urlsplit

from pydantic import HttpUrl, SecretStr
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
_PROXY_HEADERS = (
    *("x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"),
    *("forwarded", "x-real-ip", "via"),
)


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

        is_revocable = scope.get("caller", _ANYONE).tenant is not None
        await self._app(scope, receive_while_authorized if is_revocable else receive, send)


def authorize(service: Service, scope: Scope) -> None:
    """Raises if the caller may not use the route. Unless that is open, it sets the `caller`."""
    path, headers = route_path(scope), Headers(scope=scope)
    if service.settings.admin_key is None:
        _check_site(scope["scheme"], headers, service.settings.auth_proxy)
    if not is_open(path):
        caller = scope["caller"] = _identify(service, headers)
        caller.check(scope["method"], path, headers.get("x-tenant"))


def _identify(service: Service, headers: Headers) -> Caller:
    scheme, _, text = headers.get("authorization", "").partition(" ")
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
        if service.settings.auth_proxy is None:
            _check_direct(headers)
        return _ANYONE
    raise Unauthorized("The key is missing, wrong or revoked. Send `Authorization: Bearer KEY`.")


def _is_key(given: bytes, key: SecretStr | None) -> bool:
    return key is not None and secrets.compare_digest(given, key.get_secret_value().encode())


def _check_direct(headers: Headers) -> None:
    """Refuses a caller whom a proxy on this machine has let in, and who may be anywhere."""
    for name in _PROXY_HEADERS:
        if name in headers:
            raise Forbidden(
                f"The request came through a proxy ({name.title()}), and would be the admin's. Set "
                "TRUSTLORA_ADMIN_KEY, or pass --auth-proxy if the proxy checks callers itself."
            )


@lru_cache(maxsize=16)
def _is_own(host: str, proxy_host: str | None) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return is_loopback(name) or name == proxy_host


def _check_site(scheme: str, headers: Headers, proxy: HttpUrl | None) -> None:
    """Refuses a foreign web page, which can reach loopback through its visitor's browser."""
    # HttpUrl writes a URL as browsers do: in lower case, and with no default port.
    host, public = headers.get("host", "localhost"), urlsplit(str(proxy)) if proxy else None
    if not _is_own(host, public.hostname if public else None):
        raise Forbidden(
            f"The Host {host[:80]!r} is neither loopback nor that of --auth-proxy. Use 127.0.0.1, "
            "or set TRUSTLORA_ADMIN_KEY."
        )
    origin = headers.get("origin")
    if origin not in (None, f"{scheme}://{host}", public and f"{public.scheme}://{public.netloc}"):
        raise Forbidden(f"The Origin {origin!r:.80} is foreign, and no TRUSTLORA_ADMIN_KEY is set.")
