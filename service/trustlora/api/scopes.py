"""Reads an ASGI scope.

The middleware adds to it a `caller`, `authorize` to check that again, a `deadline` on the monotonic
clock, the `owner` of its body, and for a prediction its `tenant` and its route's `template`. A
gRPC call adds its `translation`.
"""

from starlette.types import Scope

from trustlora.errors import InvalidInput
from trustlora.feedback.prediction_ids import MOST_REFERENCE_BYTES
from trustlora.settings import DEFAULT_TENANT


def header(scope: Scope, name: bytes) -> bytes | None:
    for key, value in scope["headers"]:
        if key == name:
            return value
    return None


def route_path(scope: Scope) -> str:
    """The path as the router sees it, without a proxy's prefix."""
    path, root = scope["path"], scope.get("root_path")
    return path.removeprefix(root) if root and path.startswith(f"{root}/") else path


def tenant_named(scope: Scope) -> str:
    """The tenant of the request's key, or else of its X-Tenant header."""
    if (caller := scope.get("caller")) and caller.tenant:
        return caller.tenant
    given = header(scope, b"x-tenant")
    return DEFAULT_TENANT if given is None else given.decode("latin-1")


def caller_reference(scope: Scope) -> str | None:
    """A prediction's X-Reference."""
    if not (given := header(scope, b"x-reference")):
        return None
    if len(given) > MOST_REFERENCE_BYTES:
        raise InvalidInput(f"X-Reference is {len(given):,} bytes, over {MOST_REFERENCE_BYTES}.")
    try:
        return given.decode()
    except UnicodeDecodeError:
        raise InvalidInput("X-Reference is not UTF-8. Encode it so, or keep to ASCII.") from None
