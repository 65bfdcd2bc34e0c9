"""A front end's ASGI application. It never imports torch, so it starts soon and stays small."""

from starlette.types import Receive, Scope, Send

from trustlora.api.front_ends.cut_off import CutOffMiddleware
from trustlora.api.front_ends.messages import Configure, Read, Reply, Write
from trustlora.api.front_ends.predictions import PredictionRoutes
from trustlora.api.front_ends.relay import Relay
from trustlora.api.front_ends.service_client import ServiceClient
from trustlora.api.middleware.errors import ErrorMiddleware


class FrontEnd:
    """Answers predictions, and relays every other request to the service."""

    def __init__(self, service: ServiceClient, configuration: Configure) -> None:
        self._service = service
        self.predictions = PredictionRoutes(service, configuration)
        self._relay = Relay(service)
        self._relaying = ErrorMiddleware(CutOffMiddleware(self._relay, service.gone))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.predictions.app if self.predictions.matches(scope) else self._relaying
        await app(scope, receive, send)

    def take(self, message: Read | Write | Reply) -> None:
        if isinstance(message, Reply):
            self._service.take(message)
        else:
            self._relay.take(message)
