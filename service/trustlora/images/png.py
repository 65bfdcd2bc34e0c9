"""What a PNG needs beside Pillow: its metadata set aside, and its 16-bit samples kept whole."""

import logging
import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from trustlora.images.sample_range import SampleRange
from trustlora.images.samples import Mode, SampleReader, Samples
from trustlora.settings import MIB

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = ("XML:com.adobe.xmp", "Raw profile type exif", "exif")
_MOST_TEXT_BYTES = 4 * MIB
_MODES: tuple[Mode, ...] = ("L", "LA", "RGB", "RGBA")

# It logs libpng's warnings, such as that a file is interlaced.
logging.getLogger("imagecodecs").disabled = True


class Png(NamedTuple):
    """A PNG in two parts: the file that a decoder needs, and what is of use in the rest."""

    data: bytes
    info: dict[Any, Any]
    """The metadata in which Pillow finds the orientation."""
    significant_bits: int | None


def split_png(data: bytes) -> Png:
    """Takes out a PNG's colour profile and texts, which Pillow unpacks, and refuses over 1 MiB."""
    whole, kept, start = memoryview(data), bytearray(), 0
    info: dict[str, Any] = {}
    bits = None
    for kind, begin, end in _chunks(data):
        if kind == b"eXIf":
            info["exif"] = data[begin + 8 : end - 4]
        elif kind == b"sBIT":
            bits = data[begin + 8]
        elif kind == b"iCCP" or kind in _TEXTS:
            kept += whole[start:begin]
            start = end
            keyword = data[begin + 8 : begin + 88].partition(b"\0")[0].decode("latin-1")
            if kind in _TEXTS and keyword in _ORIENTATION_KEYWORDS and keyword not in info:
                text = _text(kind, data[begin + 9 + len(keyword) : end - 4])
                info[keyword] = text if keyword == "exif" else text.decode("latin-1")
    return Png(b"".join([kept, whole[start:]]) if start else data, info, bits)


def open_16_bit_png(png: Png, size: tuple[int, int]) -> SampleReader:
    """A reader with libpng, since Pillow keeps only the high byte of colour."""

    def read() -> Samples:
        # A transparent colour comes out as an alpha channel.
        values = np.atleast_3d(imagecodecs.png_decode(png.data))
        is_grey = png.data[25] == 0
        mode = _MODES[values.shape[2] - 1]
        samples = Samples(values, mode, takes_high_byte=not is_grey, info=png.info)
        return replace(samples, declared=_declared_range(samples, png.significant_bits))

    channels = 2 if png.data[25] in (0, 4) else 4
    return SampleReader(size, 2 * channels * math.prod(size) + len(png.data), read)


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each whole chunk's type, start and end."""
    start = len(SIGNATURE)
    while start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if (end := start + 12 + length) > len(data) or kind == b"IEND" or not kind.isalpha():
            return
        yield kind, start, end
        start = end


def _text(kind: bytes, body: bytes) -> bytes:
    """The start of a text, from the part of its chunk that follows the keyword."""
    is_packed = kind == b"zTXt" or (kind == b"iTXt" and body.startswith(b"\1"))
    if kind != b"tEXt":
        body = body[1:] if kind == b"zTXt" else body[2:].split(b"\0", 2)[-1]
    if not is_packed:
        return body[:_MOST_TEXT_BYTES]
    with suppress(zlib.error):
        return zlib.decompressobj().decompress(body, _MOST_TEXT_BYTES)
    return b""


def _declared_range(samples: Samples, bits: int | None) -> SampleRange | None:
    """The range that an sBIT chunk implies.

    The standard has such samples scaled up to 16 bits, which leaves a dark image's lowest bits
    empty. Some cameras write them as they are.
    """
    if bits is None or not 8 <= bits < 16:
        return None
    unscaled, (height, width, _) = SampleRange(white=2**bits - 1), samples.values.shape
    some = samples.values[:: 1 + height // 256, :: 1 + width // 256, 0]
    uses_low_bits = np.mean(some % 2 ** (16 - bits) > 1) > 0.01
    is_unscaled = samples.extent.top <= unscaled.white and uses_low_bits
    return unscaled if is_unscaled else SampleRange(white=2**16 - 1)
