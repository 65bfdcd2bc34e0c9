"""Parses a protobuf message in bounded memory."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from google.protobuf.message import DecodeError

from trustlora.api.grpc.messages import MESSAGES
from trustlora.errors import InvalidInput, TooLarge

# For a request's names, shapes, parameters and outputs.
_SPARE_VALUES = 1000
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


def parse(name: str, data: bytes, most_images: int) -> Any:
    """The message of the class `name`."""
    kind, most = MESSAGES[name], most_images + _SPARE_VALUES
    try:
        # An empty tensor takes two bytes to send and dozens to hold, so values are counted first.
        if sum(islice(_counts(memoryview(data), kind.DESCRIPTOR), most + 1)) > most:
            raise TooLarge(
                f"The message has more values than {most_images} images need. Send each as one "
                "BYTES element, and split the request or raise --max-request-images."
            )
        return kind.FromString(data)
    except DecodeError:
        raise InvalidInput("The message is not this method's request, in protobuf.") from None


def _counts(data: memoryview, descriptor: Any) -> Iterator[int]:
    """For each field on the wire, nested ones too, the most values that it may hold."""
    place = 0
    while place < len(data):
        yield 1
        tag, place = _varint(data, place)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, place = _varint(data, place)
        elif wire_type in _FIXED_SIZES:
            place += _FIXED_SIZES[wire_type]
        elif wire_type == _DELIMITED and number < 2**29:
            size, start = _varint(data, place)
            content, place = data[start : start + size], start + size
            field = descriptor.fields_by_number.get(number)
            if field and field.message_type:
                yield from _counts(content, field.message_type)
            elif field and field.type == field.TYPE_INT64:  # A packed shape.
                yield len(content)
        else:
            raise DecodeError


def _varint(data: memoryview, place: int) -> tuple[int, int]:
    """The number at `place`, and the place after it."""
    value = 0
    for index, byte in enumerate(data[place : place + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, place + index + 1
    raise DecodeError
