"""The ASGI application: the routes, inside their middleware."""

from functools import cache
from http import HTTPStatus
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from trustlora import __version__
from trustlora.api import openapi
from trustlora.api.callers import DOCS_ASSETS
from trustlora.api.errors import error_response, refusal
from trustlora.api.middleware.auth import AuthMiddleware
from trustlora.api.middleware.errors import ErrorMiddleware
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
from trustlora.errors import InvalidInput, describe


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
    _replace_default_handlers(app)

    def with_middleware(routes: ASGIApp) -> ASGIApp:
        """From the innermost to the outermost. Only HTTP passes through it."""
        stack: ASGIApp = RequestLimitsMiddleware(routes, service.settings)
        stack = LoadSheddingMiddleware(stack, service)
        stack = AuthMiddleware(stack, service)
        stack = TranslationMiddleware(stack, service)
        stack = ObservabilityMiddleware(
            ErrorMiddleware(stack),
            service.settings,
            service.metrics.observe_request,
            sends_request_id,
        )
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


def _replace_default_handlers(app: FastAPI) -> None:
    """Gives the errors that FastAPI answers by itself the same form as ours."""

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return refusal(InvalidInput(describe(error.errors())), request.scope)

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}. See /docs."
        return error_response(request.scope, error.status_code, code, message, error.headers)
