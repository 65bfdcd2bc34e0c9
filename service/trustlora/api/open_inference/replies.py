"""Replies of the Open Inference Protocol: a tensor for each field, with a row for each image."""

import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field
from pydantic_core import to_json
from starlette.responses import Response

from trustlora.errors import TrustLoraError
from trustlora.inference.answers import Answer, Prediction

OutputName = Literal[
    "label", "decision", "reason", "confidence", "score", "audit", "id", "error", "trust"
]


class Column(NamedTuple):
    """An output tensor's type, and its value for an answer and for a failed image."""

    datatype: Literal["BYTES", "FP64", "BOOL"]
    of_answer: Callable[[Answer], Any]
    of_failure: Callable[[TrustLoraError], Any]


# A tensor has no null, so an image that failed gets empty text and zeros.
COLUMNS: dict[OutputName, Column] = {
    "label": Column("BYTES", lambda answer: answer.label, lambda _: ""),
    "decision": Column("BYTES", lambda answer: answer.decision, lambda _: "error"),
    "reason": Column("BYTES", lambda answer: answer.reason or "", lambda _: ""),
    "confidence": Column("FP64", lambda answer: answer.confidence, lambda _: 0.0),
    "score": Column("FP64", lambda answer: answer.score, lambda _: 0.0),
    "audit": Column("BOOL", lambda answer: answer.audit, lambda _: False),
    "id": Column("BYTES", lambda answer: answer.id, lambda _: ""),
    "error": Column("BYTES", lambda _: "", str),
    "trust": Column("FP64", lambda answer: answer.trust and answer.trust.score, lambda _: 0.0),
}


class TensorMetadata(BaseModel):
    """A tensor's name, type and shape."""

    name: str
    datatype: str
    shape: list[int]


class Tensor(TensorMetadata):
    """A tensor, with its values in JSON."""

    data: list[str] | list[float] | list[bool]


class InferReply(BaseModel):
    """The reply to an inference request."""

    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, str | bool | float] = Field(description="As a prediction's own fields.")
    outputs: list[Tensor]


def reply(
    opening: dict[str, Any], prediction: Prediction, wanted: Mapping[OutputName, bool]
) -> Response:
    """The reply to a request. `wanted` says of each output whether it goes in binary."""
    results, tensors, binary = prediction.results, [], list[bytes]()
    for name, is_binary in wanted.items():
        column = COLUMNS[name]
        values = [
            column.of_answer(r) if isinstance(r, Answer) else column.of_failure(r) for r in results
        ]
        tensor: dict[str, Any] = {"name": name, "datatype": column.datatype, "shape": [len(values)]}
        if is_binary:
            binary.append(_packed(column.datatype, values))
            tensors.append(tensor | {"parameters": {"binary_data_size": len(binary[-1])}})
        else:
            tensors.append(tensor | {"data": values})
    # Labels with budgets of their own have other thresholds, and then no one speaks for all.
    thresholds = {r.threshold for r in results if isinstance(r, Answer)}
    threshold = thresholds.pop() if len(thresholds) == 1 else None
    doubts = (r.image_warning for r in results if isinstance(r, Answer) and r.image_warning)
    own = {"threshold": threshold, "image_warning": next(doubts, None), "results": None}
    facts = vars(prediction) | own
    parameters = {name: value for name, value in facts.items() if value is not None}
    text = to_json(opening | {"parameters": parameters, "outputs": tensors})
    if not binary:
        return Response(text, media_type="application/json")
    headers = {"Inference-Header-Content-Length": str(len(text))}
    return Response(b"".join([text, *binary]), 200, headers, "application/octet-stream")


def with_lengths(elements: Iterable[bytes]) -> bytes:
    """A BYTES tensor in binary: each element after its length."""
    return b"".join(struct.pack("<I", len(element)) + element for element in elements)


def _packed(datatype: str, values: list[Any]) -> bytes:
    if datatype == "BYTES":
        return with_lengths(map(str.encode, values))
    return struct.pack(f"<{len(values)}{'d' if datatype == 'FP64' else '?'}", *values)
