"""The service as a Ray Serve application. Its import path is `trustlora.ray_serve:app`."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ray import serve

from trustlora import garbage_collection
from trustlora.errors import InvalidInput, Unavailable, describe
from trustlora.logs import logging_as
from trustlora.settings import Settings

__all__ = ["app"]

# Ray's default of 5 would leave nothing to batch, and would queue where we answer 429.
_MOST_ONGOING_REQUESTS = 1024


def app(args: Mapping[str, Any]) -> serve.Application:
    """The application. `args` are settings, and the rest come from each replica's variables."""
    if unknown := args.keys() - Settings.model_fields.keys():
        raise InvalidInput(f"There is no setting named {min(unknown)}.")
    return as_deployment(Replica).bind(dict(args))


def as_deployment(kind: type) -> Any:
    deployment = serve.deployment(name="trustlora", max_ongoing_requests=_MOST_ONGOING_REQUESTS)
    return deployment(serve.ingress()(kind))


def replica_settings(values: Mapping[str, Any]) -> Settings:
    from trustlora.store.location import locate

    try:
        settings = Settings(**values)
    except ValidationError as error:
        raise InvalidInput(describe(error.errors())) from None
    if settings.admin_key is None:
        raise InvalidInput("Ray decides who can connect, so TRUSTLORA_ADMIN_KEY must be set.")
    if settings.ssl_certfile:
        raise InvalidInput("Ray's proxy holds the connections. Set up TLS there, not ssl_certfile.")
    if settings.grpc_port is not None:
        raise InvalidInput("On Ray Serve the service speaks only HTTP. Leave grpc_port out.")
    if isinstance(locate(settings.state_dir, settings.database_url), Path):
        raise InvalidInput("Replicas share PostgreSQL. Set TRUSTLORA_DATABASE_URL to its URL.")
    return settings


class Replica:
    """One replica of the service.

    Everything is imported and built here, since Ray would pickle what the driver had made.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._opened = ExitStack()
        with garbage_collection.loading():
            from trustlora.api.app import create_app
            from trustlora.app import open_service

            settings = replica_settings(values)
            self._opened.enter_context(logging_as(settings.log_format))
            self._service = self._opened.enter_context(open_service(settings))
        # Ray's proxy adds the header itself.
        self._app = create_app(self._service, sends_request_id=False)
        garbage_collection.freeze_loaded_objects()

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    def check_health(self) -> None:
        if problem := self._service.scheduler.problem:
            raise Unavailable(problem)

    def __del__(self) -> None:
        self._opened.close()
