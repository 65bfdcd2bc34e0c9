"""The HTTP application."""

from functools import cache
from typing import Any

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import Scope

from trustlora import __version__
from trustlora.api import openapi
from trustlora.api.callers import DOCS_ASSETS
from trustlora.api.errors import install_error_handlers
from trustlora.api.middleware.auth import AuthMiddleware
from trustlora.api.middleware.limits import RequestLimitsMiddleware
from trustlora.api.middleware.load_shedding import LoadSheddingMiddleware
from trustlora.api.middleware.observability import ObservabilityMiddleware
from trustlora.api.predictions import tenant_named
from trustlora.api.routes import (
    adapters,
    dashboard,
    keys,
    monitoring,
    open_inference,
    predict,
    status,
    tenants,
)
from trustlora.api.schemas import Failure
from trustlora.api.scopes import route_path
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
    for routes in (predict, tenants, keys, monitoring, adapters, status, open_inference, dashboard):
        app.include_router(routes.router)
    install_error_handlers(app)
    app.add_middleware(RequestLimitsMiddleware, settings=service.settings, owner=_whose_body)
    app.add_middleware(LoadSheddingMiddleware, service=service)
    app.add_middleware(AuthMiddleware, service=service)
    app.add_middleware(ObservabilityMiddleware, service=service, sends_request_id=sends_request_id)

    generate = app.openapi

    @cache
    def completed() -> dict[str, Any]:
        openapi.complete(document := generate())
        return document

    app.openapi = completed  # type: ignore[method-assign]
    return app


def _whose_body(scope: Scope) -> str:
    path = route_path(scope)
    return path.split("/")[3] if path.startswith("/v2/models/") else tenant_named(scope)
