"""Authentication and authorization. With no admin key, programs on this machine are admins."""

import secrets
from functools import lru_cache
from urllib.parse import urlsplit

from pydantic import HttpUrl, SecretStr
from starlette.datastructures import Headers
from starlette.types import Scope

from trustlora.api.callers import Caller, is_open
from trustlora.api.scopes import header, route_path
from trustlora.errors import Forbidden, Unauthorized
from trustlora.settings import Settings, is_loopback
from trustlora.tenants.key_secrets import KEY_PREFIX, digest_of

_ANYONE = Caller("admin")
_ADMIN = Caller("admin", key_id="admin")
_SCRAPER = Caller("metrics", key_id="metrics")
_PROXY_HEADERS = (
    *("x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"),
    *("forwarded", "x-real-ip", "via"),
)


def issued_key_digest(scope: Scope) -> str | None:
    """The digest of the request's key, if that has the form of one that the service issues."""
    given = _bearer(scope)
    return digest_of(given) if given.startswith(KEY_PREFIX.encode()) else None


def check_access(settings: Settings, scope: Scope, holder: Caller | None) -> None:
    """Raises if the caller may not use the route. Unless that is open, it sets the `caller`.

    `holder` is the one whose key has the request's `issued_key_digest`, if anyone's has.
    """
    path, headers = route_path(scope), Headers(scope=scope)
    if settings.admin_key is None:
        _check_site(scope["scheme"], headers, settings.auth_proxy)
    if not is_open(path):
        caller = scope["caller"] = _identify(settings, _bearer(scope), headers, holder)
        caller.check(scope["method"], path, headers.get("x-tenant"))


def bad_key() -> Unauthorized:
    return Unauthorized("The key is missing, wrong or revoked. Send `Authorization: Bearer KEY`.")


def _bearer(scope: Scope) -> bytes:
    scheme, _, text = (header(scope, b"authorization") or b"").partition(b" ")
    return text.strip(b" \t") if scheme.lower() == b"bearer" else b""


def _identify(settings: Settings, given: bytes, headers: Headers, holder: Caller | None) -> Caller:
    if _is_key(given, settings.admin_key):
        return _ADMIN
    if _is_key(given, settings.metrics_key):
        return _SCRAPER
    # An issued key binds its holder with no admin key too, so that it can be tried out locally.
    if holder:
        return holder
    if settings.admin_key is None and not given.startswith(KEY_PREFIX.encode()):
        if settings.auth_proxy is None:
            _check_direct(headers)
        return _ANYONE
    raise bad_key()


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
