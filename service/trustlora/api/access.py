"""Who may call. With an admin key, its holder; without one, programs on this machine."""

import secrets
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from trustlora.api.errors import refusal
from trustlora.errors import Forbidden, TrustLoraError, Unauthorized
from trustlora.settings import Settings, is_loopback

DOCS_ASSETS = "/docs/assets"
_OPEN_PATHS = {"/", "/healthz", "/readyz", "/docs", "/openapi.json", "/dashboard"}
_OPEN_FOLDERS = (f"{DOCS_ASSETS}/", "/dashboard/")


class Access:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._key = settings.admin_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                self._check(scope["path"], Headers(scope=scope))
        except TrustLoraError as error:
            await refusal(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> None:
        if self._key is None:
            _check_local(headers)
        elif path not in _OPEN_PATHS and not path.startswith(_OPEN_FOLDERS):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            expected = self._key.get_secret_value().encode()
            matches = secrets.compare_digest(given.strip().encode("latin-1"), expected)
            if scheme.lower() != "bearer" or not matches:
                raise Unauthorized("The key is missing or wrong. Send `Authorization: Bearer KEY`.")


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
