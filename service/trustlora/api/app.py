"""The HTTP application."""

from fastapi import FastAPI, Security
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from trustlora import __version__
from trustlora.api.access import DOCS_ASSETS, Access
from trustlora.api.errors import install_error_handlers
from trustlora.api.routes import adapters, dashboard, monitoring, predict, status, tenants
from trustlora.api.schemas import Failure
from trustlora.api.timing import Timing
from trustlora.serving.service import Service


def create_app(service: Service) -> FastAPI:
    # `Access` checks the key. This only gives /docs a field to type it into.
    key_field = [Security(HTTPBearer(auto_error=False))] if service.settings.admin_key else []
    app = FastAPIOffline(
        title="trustlora",
        version=__version__,
        summary="Classifies images, and accepts or rejects each answer.",
        redoc_url=None,
        static_url=DOCS_ASSETS,
        dependencies=key_field,
        responses={"4XX": {"model": Failure, "description": "The message names the cause."}},
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
    )
    app.state.service = service
    for routes in (predict, tenants, monitoring, adapters, status, dashboard):
        app.include_router(routes.router)
    install_error_handlers(app)
    app.add_middleware(Access, settings=service.settings)
    app.add_middleware(Timing, metrics=service.metrics)
    return app
