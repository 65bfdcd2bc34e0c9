"""Turns a flood of predictions away before routing, which is most of what a refusal costs."""

from starlette.types import ASGIApp, Receive, Scope, Send

from trustlora.api.errors import refusal
from trustlora.api.predictions import check_room, tenant_named
from trustlora.api.routes.predict import router
from trustlora.api.scopes import route_path
from trustlora.app import Service
from trustlora.errors import NotFound, Overloaded

_PATH = "/v1/predict"
_ROUTE = next(route for route in router.routes if getattr(route, "path", None) == _PATH)


class LoadSheddingMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and route_path(scope) == _PATH:
            try:
                check_room(self._service, scope, tenant_named(scope))
            except (Overloaded, NotFound) as error:
                scope["route"] = _ROUTE  # For its metrics.
                return await refusal(error, scope)(scope, receive, send)
        await self._app(scope, receive, send)
