"""The protocol's methods: how each message becomes a /v2 request, and each reply a message."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

from trustlora.api.grpc.messages import MESSAGES
from trustlora.api.grpc.parsing import parse
from trustlora.api.middleware.translation import HttpRequest, Translation
from trustlora.api.open_inference.replies import with_lengths
from trustlora.errors import InvalidInput
from trustlora.settings import Settings

_JSON_LENGTH = "inference-header-content-length"
_VALUE_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
# No tenant or version has so long a name, so one that is cut here is still refused.
_MOST_NAME_CHARACTERS = 200


class HttpReply(NamedTuple):
    """A route's reply."""

    status: int
    headers: Mapping[str, str]
    body: bytes


class Method(NamedTuple):
    """A method of the gRPC service."""

    respond: Callable[[HttpReply], dict[str, Any]]
    """Gives the fields of its response."""
    path: str = "/v2"
    """Its route, or with a `translation`, one that the same keys may use."""
    translation: Translation | None = None
    """None where the message has no fields, and so is never read."""
    statuses: tuple[int, ...] = (200,)
    """Those that it responds to. Any other is the call's error."""


def serialized(name: str, reply: HttpReply) -> bytes:
    """The response of the method `name`."""
    return MESSAGES[f"{name}Response"](**METHODS[name].respond(reply)).SerializeToString()


def _model_path(name: str, version: str) -> str:
    if not name:
        raise InvalidInput("The request names no model. Give a tenant's name, such as `default`.")
    # They stay escaped, so that a slash in one cannot lead to another route.
    name, version = (quote(text[:_MOST_NAME_CHARACTERS], safe="") for text in (name, version))
    return f"/v2/models/{name}" + f"/versions/{version}" * bool(version)


def _model_request(ending: str, data: bytes, settings: Settings) -> HttpRequest:
    asked = parse("ModelRequest", data, settings.max_request_images)
    return HttpRequest("GET", _model_path(asked.name, asked.version) + ending, {}, b"")


def _infer_request(data: bytes, settings: Settings) -> HttpRequest:
    """The request in the binary extension. The route checks all that the two forms share."""
    asked = parse("ModelInferRequest", data, settings.max_request_images)
    path, binary = _model_path(asked.model_name, asked.model_version), _binary_input(asked)
    inputs = [
        {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": list(tensor.shape),
            "parameters": _as_dict(tensor.parameters) | {"binary_data_size": len(binary)},
        }
        for tensor in asked.inputs
    ]
    outputs = [
        {"name": tensor.name, "parameters": _as_dict(tensor.parameters) | {"binary_data": True}}
        for tensor in asked.outputs
    ]
    parameters = _as_dict(asked.parameters) | {"binary_data_output": True}
    fields = {"id": asked.id, "parameters": parameters, "inputs": inputs, "outputs": outputs}
    text = json.dumps(fields).encode()
    return HttpRequest("POST", f"{path}/infer", {_JSON_LENGTH: str(len(text))}, text + binary)


def _binary_input(asked: Any) -> bytes:
    if [tensor.datatype for tensor in asked.inputs] != ["BYTES"]:
        return b""  # The route says what it expects instead.
    (tensor,), raw = asked.inputs, asked.raw_input_contents
    files = tensor.contents.bytes_contents
    if len(raw) != (0 if files else 1):
        raise InvalidInput(
            "The input needs either `contents.bytes_contents` or one `raw_input_contents`."
        )
    if files and tensor.shape[:1] != [len(files)]:
        raise InvalidInput(
            f"The shape is {tensor.shape[:8]}, but `bytes_contents` has {len(files)} images."
        )
    return with_lengths(files) if files else raw[0]


def _as_dict(parameters: Iterable[Any]) -> dict[str, Any]:
    return {entry.key: value for entry in parameters for _, value in entry.value.ListFields()}


def _infer_response(reply: HttpReply) -> dict[str, Any]:
    place = int(reply.headers[_JSON_LENGTH])
    fields, contents = json.loads(reply.body[:place]), []
    for tensor in fields["outputs"]:
        start, place = place, place + tensor.pop("parameters")["binary_data_size"]
        contents.append(reply.body[start:place])
    parameters = [
        {"key": name, "value": {_VALUE_FIELDS[type(value)]: value}}
        for name, value in fields["parameters"].items()
    ]
    return fields | {"parameters": parameters, "raw_output_contents": contents}


def _metadata_response(reply: HttpReply) -> dict[str, Any]:
    return json.loads(reply.body)


def _probe_response(field: str, reply: HttpReply) -> dict[str, Any]:
    return {field: reply.status == 200}


METHODS = {
    "ServerLive": Method(partial(_probe_response, "live"), "/v2/health/live", statuses=(200, 503)),
    "ServerReady": Method(
        partial(_probe_response, "ready"), "/v2/health/ready", statuses=(200, 503)
    ),
    "ServerMetadata": Method(_metadata_response),
    "ModelReady": Method(
        partial(_probe_response, "ready"),
        translation=Translation(partial(_model_request, "/ready")),
        statuses=(200, 404, 503),
    ),
    "ModelMetadata": Method(
        _metadata_response, translation=Translation(partial(_model_request, ""))
    ),
    "ModelInfer": Method(
        _infer_response, translation=Translation(_infer_request, is_prediction=True)
    ),
}
