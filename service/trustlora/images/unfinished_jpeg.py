"""JPEGs that lack their end marker, as some phones and webcams write them.

libjpeg makes up whatever is missing before an end marker, so adding one would also pass a file
that was cut short. The file is ended in several ways instead, with other filler before the marker
each time. It is whole if the filler makes no difference.
"""

import re
import zlib
from collections.abc import Callable

from PIL import Image

from trustlora.images.rgb import tiles

_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_START_OF_SCAN, _END = 0xDA, 0xD9
_FRAMES, _PROGRESSIVE = (0xC0, 0xC1, 0xC2), 0xC2
# They start with the bits 0, 10, 110 and 1110, so that they cannot all be the same Huffman code.
# They go on differing, since a first code may fall in a block outside the picture.
_FILLERS = [bytes((first + 37 * n) % 255 for n in range(64)) for first in (0x00, 0x9B, 0xD6, 0xEC)]
_MOST_SEGMENTS = 10_000
# Samsung's phones write this name eight bytes into a trailer of their own.
_SAMSUNG_TRAILER = b"Image_UTC_Data"


def load_unfinished(data: bytes, load: Callable[[bytes], Image.Image]) -> Image.Image | None:
    """What `load` makes of a JPEG once it is ended, or None if it lacks more than its marker."""
    if (scan := _last_scan(data)) is None:
        return None
    start, end = scan
    # A last 0xFF is half of a marker, or of an escaped byte.
    body = data[:end] + b"\0" * data.endswith(b"\xff", 0, end)
    # If the file stops where a restart marker was due, only filler after that marker is read.
    restarts = sum(data.count(bytes([0xFF, 0xD0 + number]), start, end) for number in range(8))
    restart = bytes([0xFF, 0xD0 + restarts % 8])
    checksums = set()
    for filler in _FILLERS:
        image = None  # One at a time, since the budget is for one.
        image = load(b"".join([body, filler, restart, filler, b"\xff\xd9"]))
        checksums.add(tuple(zlib.crc32(image.crop(box).tobytes()) for box in tiles(image.size)))
        if len(checksums) > 1:
            return None
    return image


def _last_scan(data: bytes) -> tuple[int, int] | None:
    """The span of the data that completes the picture, unless it is absent or properly ended."""
    position, is_progressive = 2, False
    awaited: set[tuple[int, int]] = set()  # Of a component and one of its 64 coefficients.
    for _ in range(_MOST_SEGMENTS):
        if not (marker := _MARKER.search(data, position)) or marker[0][1] == _END:
            return None
        kind, start = marker[0][1], marker.end() + 2
        position = marker.end() + int.from_bytes(data[marker.end() : start])
        if position > len(data):
            return None
        if kind in _FRAMES:
            is_progressive = kind == _PROGRESSIVE
            awaited = {(own, n) for own in data[start + 6 : position : 3][:4] for n in range(64)}
        elif kind == _START_OF_SCAN and awaited:
            first, last, precision = data[position - 3 : position] if is_progressive else (0, 63, 0)
            if precision & 0x0F == 0:  # Otherwise a later scan brings the lower bits.
                components = data[start + 1 : position - 3 : 2][:4]
                awaited -= {(own, n) for own in components for n in range(first, last + 1)}
            if not awaited:
                return _span(data, position)
    return None


def _span(data: bytes, start: int) -> tuple[int, int] | None:
    marker = _MARKER.search(data, start)
    if marker and marker[0][1] == _END:
        return None
    end = marker.start() if marker else len(data)
    trailer = data.find(_SAMSUNG_TRAILER, start + 8, end)
    return start, end if trailer < 0 else trailer - 8
