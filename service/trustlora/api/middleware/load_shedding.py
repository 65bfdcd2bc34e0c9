"""Load shedding: refuses what a tenant has no room for, before routing and before any body."""

from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from trustlora.api.scopes import route_path, tenant_named
from trustlora.app import Service

_PREDICTIONS = {
    template: compile_path(template)[0]
    for template in (
        "/v1/predict",
        "/v2/models/{name}/infer",
        "/v2/models/{name}/versions/{version}/infer",
        "/v1/tenants/{name}/explain",
    )
}


class LoadSheddingMiddleware:
    """Asks the admission controller about each request, so that a refusal costs little."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        shed_prediction(self._service, scope)
        caller, path = scope.get("caller"), route_path(scope)
        if not (caller and caller.tenant) or path.startswith(("/v1/predict", "/v2")):
            return await self._app(scope, receive, send)
        with self._service.admission.call(caller.tenant):
            await self._app(scope, receive, send)


def shed_prediction(service: Service, scope: Scope) -> None:
    """For a prediction, sets the scope's `tenant`, and raises if that has no room."""
    path, admission = route_path(scope), service.admission
    for template, pattern in _PREDICTIONS.items() if scope["method"] == "POST" else ():
        if match := pattern.match(path):
            name = match.groupdict().get("name") or tenant_named(scope)
            if name in service.tenants:  # Otherwise the route says what is wrong with the name.
                scope["tenant"], scope["template"] = name, template
                if template.endswith("/explain"):
                    admission.queue.check(name, 1)
                    admission.trial_limiter.check(name, 1, spend=False)
                else:
                    admission.check(name)
            break
