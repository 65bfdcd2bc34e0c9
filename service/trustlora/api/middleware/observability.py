"""Gives each request an id, times it, and logs it."""

import logging
import re
import secrets
import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trustlora.api.callers import Caller
from trustlora.api.scopes import header
from trustlora.logs import request_id
from trustlora.settings import Settings

_REQUEST_ID = b"x-request-id"
# A caller's own id is used only if it can be put in a header and a log as it is.
_SAFE_ID = re.compile(rb"[\w.:=-]{1,128}")
# These come too often to log each, unless --access-log asks for it.
_CHANGES_NOTHING = ("/predict", "/infer", "/explain", "/preview", "other")

_log = logging.getLogger(__name__)


class ObservabilityMiddleware:
    """Sits outside all that can answer, so every reply has its id, its metric and its log line."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        observe: Callable[[str, int, float], None],
        sends_request_id: bool = True,
    ) -> None:
        """`observe` takes each request's route, status and seconds."""
        self._app = app
        self._sends_request_id = sends_request_id
        self._logs_all = settings.access_log
        self._observe = observe

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun, status, given = time.perf_counter(), 500, header(scope, _REQUEST_ID)
        own_id = given.decode() if given and _SAFE_ID.fullmatch(given) else secrets.token_hex(8)
        token = request_id.set(own_id)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if self._sends_request_id:
                    message["headers"] = [*message["headers"], (_REQUEST_ID, own_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._record(scope, status, time.perf_counter() - begun)
            request_id.reset(token)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # The route's template, never the path: callers must not be able to mint series.
        route = scope.get("template") or getattr(scope.get("route"), "path", "other")
        self._observe(route, status, seconds)
        is_change = scope["method"] != "GET" and not route.endswith(_CHANGES_NOTHING)
        if not (self._logs_all or is_change or status == 500):
            return
        caller: Caller | None = scope.get("caller")
        fields = {
            "method": scope["method"],
            "route": route,
            "status": status,
            "seconds": round(seconds, 4),
            "tenant": scope.get("tenant") or (caller and caller.tenant),
            "key_id": caller and caller.key_id,
        }
        # A refused name may be anything, even a key that was pasted in the wrong place.
        names = {"names": scope.get("path_params", {})} if status < 400 else {}
        _log.info("%s %s %s", scope["method"], route, status, extra=fields | names)
