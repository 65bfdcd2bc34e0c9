"""The ASGI application: the routes, inside their middleware."""

from functools import cache
from typing import Any

from fastapi import Depends, FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp, Receive, Scope, Send

from trustlora import __version__
from trustlora.api import openapi
from trustlora.api.callers import DOCS_ASSETS
from trustlora.api.middleware.auth import AuthMiddleware
from trustlora.api.middleware.errors import ErrorMiddleware, replace_default_handlers
from trustlora.api.middleware.limits import RequestLimitsMiddleware
from trustlora.api.middleware.load_shedding import LoadSheddingMiddleware
from trustlora.api.middleware.observability import ObservabilityMiddleware
from trustlora.api.middleware.routing import RoutingMiddleware
from trustlora.api.middleware.translation import TranslationMiddleware
from trustlora.api.routes import (
    adapters,
    dashboard,
    feedback,
    jobs,
    keys,
    models,
    monitoring,
    open_inference,
    predict,
    review,
    status,
    tenants,
)
from trustlora.api.schemas import Failure
from trustlora.api.writes import refuse_unheeded_dry_run
from trustlora.app import Service


def create_app(service: Service, *, sends_request_id: bool = True) -> FastAPI:
    app = FastAPIOffline(
        title="trustlora",
        version=__version__,
        summary="Classifies images, and accepts or rejects each answer.",
        redoc_url=None,
        static_url=DOCS_ASSETS,
        responses={
            status: {"model": Failure, "description": "The message names the cause."}
            for status in ("4XX", "5XX")
        },
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
    )
    app.state.service = service
    app.include_router(predict.router)
    for routes in (
        *(tenants, keys, monitoring, feedback, review),
        *(models, jobs, adapters, status, open_inference),
    ):
        app.include_router(routes.router, dependencies=[Depends(refuse_unheeded_dry_run)])
    dashboard.mount_on(app)
    replace_default_handlers(app)

    def with_middleware(routes: ASGIApp) -> ASGIApp:
        """From the innermost to the outermost. Only HTTP passes through it."""
        stack: ASGIApp = RequestLimitsMiddleware(routes, service.settings)
        stack = LoadSheddingMiddleware(stack, service)
        stack = AuthMiddleware(stack, service)
        stack = TranslationMiddleware(stack, service)
        stack = ObservabilityMiddleware(ErrorMiddleware(stack), service, sends_request_id)
        stack = RoutingMiddleware(stack, service.settings.root_path)

        async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
            await (stack if scope["type"] == "http" else routes)(scope, receive, send)

        return dispatch

    app.add_middleware(with_middleware)
    generate = app.openapi

    @cache
    def completed() -> dict[str, Any]:
        openapi.complete(document := generate())
        return document

    app.openapi = completed  # type: ignore[method-assign]
    return app
