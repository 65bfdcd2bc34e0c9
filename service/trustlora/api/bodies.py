"""Reads request bodies, within their limits."""

import asyncio
import base64
import codecs
import json
import sys
from collections.abc import AsyncGenerator
from typing import IO, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from trustlora.errors import (
    InvalidImage,
    InvalidInput,
    MissingBody,
    TooLarge,
    TrustLoraError,
    describe,
)
from trustlora.settings import MIB, Settings

_MAX_POLICY_BYTES = MIB
_MOST_COMMAS = 100_000
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_ASCII_SPACES = bytes(code for code in range(128) if chr(code).isspace())
_OTHER_SPACES = list(filter(str.isspace, map(chr, range(128, 0x3001))))
_Model = TypeVar("_Model", bound=BaseModel)


class EncodedImages(BaseModel):
    """Image files in base64."""

    model_config = ConfigDict(extra="forbid")

    images: list[str] = Field(fail_fast=True)


class _MultipartParser(MultiPartParser):
    """Starlette's parser, kept in memory. By itself it would accept a body that is cut off."""

    spool_max_size = sys.maxsize
    is_complete = False

    def on_end(self) -> None:
        self.is_complete = True


async def read_images(request: Request, settings: Settings) -> list[bytes | TrustLoraError]:
    """The images of any of the three body forms, with an error in the place of a bad one."""
    media_type = _media_type(request)
    limit = settings.max_request_bytes
    images: list[bytes | TrustLoraError]
    if media_type == "multipart/form-data":
        images = [*(await _read_files(request, limit, "--max-request-bytes", "file"))["file"]]
    elif media_type == "application/json":
        body = await read_body(request, limit, "--max-request-bytes")
        images = await asyncio.to_thread(_decode_json, body, settings)
    else:
        # Whatever the type says: curl calls a raw upload a form, and many clients send none.
        option = "--max-image-bytes" if settings.max_image_bytes < limit else "--max-request-bytes"
        body = await read_body(request, min(settings.max_image_bytes, limit), option)
        if body[:64].lstrip().startswith(b"{"):
            raise InvalidInput("The body looks like JSON. Send `Content-Type: application/json`.")
        images = [body] if body else []
    if not images:
        raise InvalidInput(
            "The request has no image. Send one as the body, as multipart `file` parts, "
            'or as JSON {"images": [base64, ...]}.'
        )
    check_count(len(images), settings.max_request_images)
    return images


async def read_adapter_files(request: Request, settings: Settings) -> tuple[bytes, bytes]:
    files: dict[str, list[bytes]] = {}
    if _media_type(request) == "multipart/form-data":
        limit = settings.max_adapter_bytes
        files = await _read_files(request, limit, "--max-adapter-bytes", "config", "weights")
    for part in ("config", "weights"):
        if len(files.get(part, ())) != 1:
            raise InvalidInput(
                f"The upload needs one multipart part named `{part}`, as from curl "
                "-F config=@adapter_config.json -F weights=@adapter_model.safetensors."
            )
    return files["config"][0], files["weights"][0]


async def read_object(request: Request, most_bytes: int = _MAX_POLICY_BYTES) -> dict[str, Any]:
    """A JSON object under any Content-Type, so that a plain `curl -d` works. No body is {}."""
    body = await read_body(request, most_bytes, None)
    if body.count(b",") > _MOST_COMMAS:  # Parsed, so many take twenty times the body's memory.
        raise TooLarge(f"The JSON has over {_MOST_COMMAS:,} values. Send less at once.")
    try:
        fields = json.loads(body) if body.strip() else {}
    except RecursionError:
        raise InvalidInput("The body's JSON is nested too deeply.") from None
    except ValueError as error:
        raise InvalidInput(f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise InvalidInput("The body must be a JSON object: {...}. See /docs for its fields.")
    return fields


async def read_model(request: Request, kind: type[_Model]) -> _Model:
    try:
        return kind.model_validate(await read_object(request))
    except ValidationError as error:
        raise InvalidInput(describe(error.errors())) from None


async def _read_files(
    request: Request, limit: int, option: str, *names: str
) -> dict[str, list[bytes]]:
    """The files of a multipart body, by the names of their parts."""
    parser = _MultipartParser(request.headers, _limited(request, limit, option))
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidInput(f"The multipart body is malformed: {error}") from None
    if not parser.is_complete:
        raise InvalidInput("The multipart body is cut off before its closing boundary.")
    files: dict[str, list[bytes]] = {name: [] for name in names}
    for name, part in form.multi_items():
        if name not in files:
            wanted = " and ".join(f"`{name}`" for name in names)
            raise InvalidInput(f"Unexpected part {name[:80]!r}. This route takes {wanted}.")
        if not isinstance(part, UploadFile):
            raise InvalidInput(f"The part `{name}` is text. Send a file: curl -F {name}=@PATH.")
        with part.file:
            files[name].append(part.file.read())
    return files


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def _limited(request: Request, limit: int, option: str | None) -> AsyncGenerator[bytes]:
    cure = f" Send less, or raise {option}." if option else ""
    message = f"The body is over the limit of {limit:,} bytes.{cure}"
    if (declared := int(request.headers.get("content-length", 0))) > limit:
        raise TooLarge(message)
    received = 0
    async for chunk in request.stream():
        received += len(chunk)
        if received > limit:
            raise TooLarge(message)
        yield chunk
    # Ray's proxy drops the body of a request that offers an upgrade, and chunks declare no length.
    is_dropped = not received and {"upgrade", "transfer-encoding"} <= {*request.headers}
    if received < declared or is_dropped:
        raise MissingBody(
            f"The request declared a body, but only {received:,} bytes of it came. Send it again "
            "over HTTP/1.1, with no Upgrade header."
        )


async def read_body(request: Request, limit: int, option: str | None) -> bytes:
    return b"".join([chunk async for chunk in _limited(request, limit, option)])


async def save_body(request: Request, file: IO[bytes], limit: int, option: str) -> None:
    """Writes a body to a file as it comes, so that memory never holds it."""
    async for chunk in _limited(request, limit, option):
        await asyncio.to_thread(file.write, chunk)


def check_values(body: bytes, most: int) -> None:
    # Parsing millions of values would hold the interpreter for minutes. An image has at most one
    # comma of its own, in a data: URL.
    if body.count(b",") > 2 * most + 100:
        raise TooLarge(
            f"The JSON has more values than {most} images need. Send each as one base64 string, "
            "and split the request or raise --max-request-images."
        )


def _decode_json(body: bytes, settings: Settings) -> list[bytes | TrustLoraError]:
    # An image's bytes hold commas too, and would be refused for having too many values.
    if not body.lstrip(codecs.BOM_UTF8 + _ASCII_SPACES).startswith((b"{", b"[")):
        raise InvalidInput(
            'The Content-Type says JSON, but the body is not {"images": [base64, ...]}. '
            "Send an image's own bytes with any other Content-Type."
        )
    check_values(body, most := settings.max_request_images)
    try:
        encoded = EncodedImages.model_validate_json(body).images
    except ValidationError as error:
        raise InvalidInput(
            f'Expected JSON {{"images": [base64, ...]}}. {describe(error.errors())}'
        ) from None
    check_count(len(encoded), most)
    return [decode_base64(text, settings.max_image_bytes) for text in encoded]


def decode_base64(text: str, most_bytes: int) -> bytes | TrustLoraError:
    """A file's bytes. It also takes a data: URL, wrapped lines, URL-safe digits and no padding."""
    if len(text) > 1.5 * most_bytes + 1024:  # Too long, however its lines are wrapped.
        return TooLarge(
            f"The image is over the limit of {most_bytes:,} bytes. "
            "Shrink it, or raise --max-image-bytes."
        )
    if text.startswith("data:"):
        text = text.partition(",")[2]
    try:
        for space in () if text.isascii() else _OTHER_SPACES:
            text = text.replace(space, "")
        digits = text.encode().translate(_FROM_URL_SAFE, _ASCII_SPACES).rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        return InvalidImage("The image is not valid base64. Send its bytes, not a path or URL.")


def check_count(count: int, most: int) -> None:
    if count > most:
        raise TooLarge(
            f"The request has {count:,} images, over the limit of {most}. "
            "Split it, or raise --max-request-images."
        )
