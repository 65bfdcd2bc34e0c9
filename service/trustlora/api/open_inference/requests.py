"""Requests of the Open Inference Protocol, as JSON or with Triton's binary extension."""

import math
import struct
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from trustlora.api.bodies import check_count, check_values, decode_base64
from trustlora.api.open_inference.replies import OutputName
from trustlora.errors import InvalidInput, TrustLoraError, describe
from trustlora.settings import Settings

_LENGTH = struct.Struct("<I")
_Size = Annotated[int, Field(ge=0, le=2**40)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _OpenParameters(_Strict):
    """Parameters, to which the protocol lets a caller add any. Unknown ones are ignored."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _refuse_extensions(cls, given: Any) -> Any:
        """Refuses those that ask for a tensor in another place or form than the caller will get."""
        for name in ("shared_memory_region", "classification"):
            if isinstance(given, dict) and given.get(name):
                raise ValueError(f"The service lacks Triton's extension for `{name}`. Leave it out")
        return given


class InputParameters(_OpenParameters):
    """An input tensor's parameters."""

    binary_data_size: _Size | None = None
    content_type: str | None = Field(None, description="Ignored.")


class Input(_Strict):
    """The input tensor, with a file for each image."""

    name: Literal["image"]
    datatype: Literal["BYTES"]
    shape: list[_Size] = Field(min_length=1, max_length=2, description="[n], or [n, 1].")
    parameters: InputParameters | None = None
    data: list[str] | list[list[str]] | None = Field(None, description="Each file, in base64.")


class OutputParameters(_OpenParameters):
    """An output tensor's parameters."""

    binary_data: bool | None = None


class Output(_Strict):
    """An output that the caller wants."""

    name: OutputName
    parameters: OutputParameters | None = None


class Parameters(_OpenParameters):
    """A request's parameters."""

    alpha: float | None = Field(None, ge=0, le=1, description="For this request only.")
    trust: bool = False
    binary_data_output: bool = False
    timeout: _Size = Field(0, description="In microseconds. 0 is none.")


class InferRequest(_Strict):
    """An inference request."""

    id: str | None = Field(None, max_length=1024)
    model_name: str | None = Field(None, description="Ignored. The path names the tenant.")
    parameters: Parameters | None = None
    inputs: list[Input] = Field(min_length=1, max_length=1)
    outputs: list[Output] | None = Field(None, max_length=32)


class Parsed(NamedTuple):
    """A request, and its images' bytes or errors."""

    request: InferRequest
    images: list[bytes | TrustLoraError]


def parse(body: bytes, json_length: str | None, settings: Settings) -> Parsed:
    """Parses a body. `json_length` is the header Inference-Header-Content-Length."""
    text = body if json_length is None else body[: _json_length(json_length, len(body))]
    check_values(text, settings.max_request_images)
    try:
        request = InferRequest.model_validate_json(text)
    except ValidationError as error:
        problems = error.errors()
        of_input = any(problem["loc"][:1] in ((), ("inputs",)) for problem in problems)
        hint = "Expected one BYTES input named `image`. " if of_input else ""
        raise InvalidInput(hint + describe(problems)) from None
    (tensor,), binary = request.inputs, memoryview(body)[len(text) :]
    if not (count := math.prod(tensor.shape)) or tensor.shape[1:] not in ([], [1]):
        raise InvalidInput(f"The shape is {tensor.shape}. For n images it is [n] or [n, 1].")
    check_count(count, settings.max_request_images)
    size = tensor.parameters.binary_data_size if tensor.parameters else None
    if (size is None) == (tensor.data is None):
        raise InvalidInput("The input needs either `data` or the parameter `binary_data_size`.")
    if (size or 0) != len(binary):
        raise InvalidInput(
            f"binary_data_size is {size}, but {len(binary):,} bytes follow the JSON, whose length "
            "Inference-Header-Content-Length must give."
        )
    if tensor.data is None:
        return Parsed(request, [*_split(binary, count)])
    texts = [text for row in tensor.data for text in ([row] if isinstance(row, str) else row)]
    if len(texts) != count:
        raise InvalidInput(f"The shape is {tensor.shape}, but `data` has {len(texts)} images.")
    return Parsed(request, [decode_base64(text, settings.max_image_bytes) for text in texts])


def _json_length(given: str, body_length: int) -> int:
    if not (given.isascii() and given.isdigit() and len(given) < 19 and int(given) <= body_length):
        raise InvalidInput(
            f"Inference-Header-Content-Length must be a number up to the body's {body_length:,}."
        )
    return int(given) or body_length


def _split(binary: memoryview, count: int) -> list[bytes]:
    files, place = list[bytes](), 0
    while len(files) < count and place + _LENGTH.size <= len(binary):
        start = place + _LENGTH.size
        place = start + _LENGTH.unpack_from(binary, place)[0]
        files.append(bytes(binary[start:place]))
    if (len(files), place) != (count, len(binary)):
        raise InvalidInput(
            f"The binary data is not {count} files, each after its length in four bytes, "
            "little-endian."
        )
    return files
