"""Gives each request an id, times it, and logs it."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trustlora.api.callers import Caller
from trustlora.api.errors import defect
from trustlora.api.scopes import REQUEST_ID, request_id_of
from trustlora.app import Service
from trustlora.logs import request_id

# These come too often to log each, unless --access-log asks for it.
_CHANGES_NOTHING = ("/predict", "/infer", "/explain", "/preview", "other")

_log = logging.getLogger(__name__)


class ObservabilityMiddleware:
    def __init__(self, app: ASGIApp, service: Service, sends_request_id: bool) -> None:
        self._app = app
        self._sends_request_id = sends_request_id
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        begun, status = time.perf_counter(), None
        token = request_id.set(own_id := request_id_of(scope))

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if self._sends_request_id:
                    message["headers"] = [*message["headers"], (REQUEST_ID, own_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:  # The caller gets a fixed message, and the id that finds this line.
            _log.exception("A request failed.")
            if status is None:
                await defect(scope)(scope, receive, send_with_id)
        finally:
            # The route's template, never the path: callers must not be able to mint series.
            route = getattr(scope.get("route"), "path", "other")
            observe(self._service, scope, route, status or 500, time.perf_counter() - begun)
            request_id.reset(token)


def observe(service: Service, scope: Scope, route: str, status: int, seconds: float) -> None:
    service.metrics.observe_request(route, status, seconds)
    is_change = scope["method"] != "GET" and not route.endswith(_CHANGES_NOTHING)
    if not (service.settings.access_log or is_change or status == 500):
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
