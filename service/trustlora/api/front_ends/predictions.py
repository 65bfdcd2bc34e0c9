"""The routes that a front end answers itself, inside the service's own middleware."""

import re
from functools import partial

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from trustlora.api.authorization import check_access, issued_key_digest
from trustlora.api.callers import Caller
from trustlora.api.front_ends.cut_off import CutOffMiddleware
from trustlora.api.front_ends.messages import Check, Configure, Record
from trustlora.api.front_ends.remote_pipeline import RemotePipeline
from trustlora.api.front_ends.service_client import ServiceClient
from trustlora.api.middleware.errors import ErrorMiddleware
from trustlora.api.middleware.limits import RequestLimitsMiddleware
from trustlora.api.middleware.observability import ObservabilityMiddleware
from trustlora.api.middleware.routing import RoutingMiddleware
from trustlora.api.open_inference.infer import answer_inference
from trustlora.api.predictions import answer_prediction
from trustlora.api.scopes import route_path, tenant_named
from trustlora.errors import NotFound
from trustlora.settings import NAME_PATTERN

_PREDICT, _INFER = "/v1/predict", "/v2/models/{name}/infer"
_INFER_PATH = re.compile(_INFER.replace("{name}", f"({NAME_PATTERN.strip('^$')})"))


class PredictionRoutes:
    """`POST /v1/predict` and `POST /v2/models/{name}/infer`, as an ASGI application."""

    def __init__(self, service: ServiceClient, configuration: Configure) -> None:
        self.failures = 0
        """How many requests have had an error for a reply."""
        self._service = service
        self._settings = settings = configuration.settings
        self._pipeline = RemotePipeline(service, configuration)
        self._limited = RequestLimitsMiddleware(self._answer, settings)
        stack: ASGIApp = ErrorMiddleware(CutOffMiddleware(self._authorize_and_shed, service.gone))
        stack = ObservabilityMiddleware(stack, settings, self._record)
        self.app = RoutingMiddleware(stack, settings.root_path)

    def matches(self, scope: Scope) -> bool:
        """Whether a request is for these routes. A query to `/v2` needs the service's checks."""
        if scope["method"] != "POST":
            return False
        path = route_path({"path": scope["path"], "root_path": self._settings.root_path})
        return path == _PREDICT or bool(_INFER_PATH.fullmatch(path) and not scope["query_string"])

    async def _authorize_and_shed(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Does the work of `AuthMiddleware` and `LoadSheddingMiddleware`, with one question."""
        infer, digest = _INFER_PATH.fullmatch(route_path(scope)), issued_key_digest(scope)
        check = Check(
            self._service.next_number(), digest, infer[1] if infer else tenant_named(scope)
        )
        holder, refusal = await self._service.ask(check)
        check_access(self._settings, scope, holder and Caller(*holder))
        name = scope["caller"].tenant or check.tenant
        scope["template"] = _INFER if infer else _PREDICT
        if not isinstance(refusal, NotFound):  # An unknown name may be anything, so is not logged.
            scope["tenant"] = name
        if refusal:
            raise refusal
        scope["path_params"] = {"name": name} if infer else {}
        scope["key_digest"] = digest if scope["caller"].tenant else None
        await self._limited(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = answer_prediction if scope["template"] == _PREDICT else answer_inference
        predict = partial(self._pipeline.predict, scope["key_digest"])
        response = await answer(Request(scope, receive), scope["tenant"], self._settings, predict)
        await response(scope, receive, send)

    def _record(self, route: str, status: int, seconds: float) -> None:
        self.failures += status >= 400
        self._service.send(Record(route, status, seconds))
