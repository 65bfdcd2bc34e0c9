"""Fits a request to the router: its path under `--root-path`, and HEAD as GET."""

import re

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ORIGIN = re.compile(r"^https?://[^/]*")


class RoutingMiddleware:
    """Serves every route under the prefix and without it, since only some proxies strip it.

    It also reduces the router's redirects to a path. The scheme and the host that the service sees
    are often not those that the caller used.
    """

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "HEAD":
            # A copy, since the server reads its own scope to know that it must drop the body.
            scope = {**scope, "method": "GET"}
        if root := self._root:
            path = scope["path"]
            if f"{path}/".startswith(f"{root}/"):
                path = path.removeprefix(root) or "/"
            scope = {**scope, "path": root + path, "root_path": root + scope.get("root_path", "")}

        async def send_relative(message: Message) -> None:
            if message.get("status") == 307:
                headers = MutableHeaders(scope=message)
                headers["location"] = _ORIGIN.sub("", headers["location"])
            await send(message)

        await self._app(scope, receive, send_relative)
