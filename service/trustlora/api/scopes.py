"""What the middleware reads from an ASGI scope, and what it leaves there for the routes.

That is `caller`, `deadline` (on the monotonic clock) and, for a prediction, `tenant`.
"""

import re
import secrets

from starlette.types import Scope

REQUEST_ID = b"x-request-id"
_SAFE_ID = re.compile(rb"[\w.:=-]{1,128}")


def header(scope: Scope, name: bytes) -> bytes | None:
    return next((value for key, value in scope["headers"] if key == name), None)


def route_path(scope: Scope) -> str:
    """The path as the router sees it, without a proxy's prefix."""
    path, root = scope["path"], scope.get("root_path")
    return path.removeprefix(root) if root and path.startswith(f"{root}/") else path


def request_id_of(scope: Scope) -> str:
    """The caller's own, if it can be put in a header and a log as it is."""
    given = header(scope, REQUEST_ID)
    return given.decode() if given and _SAFE_ID.fullmatch(given) else secrets.token_hex(8)
