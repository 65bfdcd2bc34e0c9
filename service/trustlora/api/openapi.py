"""Says in the OpenAPI document what FastAPI cannot see: keys, deadlines and unparsed bodies."""

from typing import Any

from pydantic import BaseModel

from trustlora.api.callers import is_open

_SCHEME = "HTTPBearer"
_REFERENCE = "#/components/schemas/{model}"
_TIMEOUT = {
    "name": "x-timeout",
    "in": "header",
    "description": "Seconds after which the answer is no longer wanted.",
    "schema": {"type": "number", "exclusiveMinimum": 0},
}


def json_body(kind: type[BaseModel], *, required: bool = False) -> dict[str, Any]:
    """The OpenAPI description of a JSON body, for a route that reads its own."""
    content = {"application/json": {"schema": kind.model_json_schema(ref_template=_REFERENCE)}}
    return {"requestBody": {"required": required, "content": content}}


def complete(document: dict[str, Any]) -> None:
    document["components"]["securitySchemes"] = {_SCHEME: {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if is_open(path) else [{_SCHEME: []}]
            for form in operation.get("requestBody", {}).get("content", {}).values():
                document["components"]["schemas"] |= form["schema"].pop("$defs", {})
            if path.endswith(("/predict", "/infer", "/explain")):
                operation["parameters"].append(_TIMEOUT)
