"""Detection of plain JPEGs: those whose header shows that they need nothing but decoding."""

import hashlib
import io
import math

from PIL import ExifTags, JpegImagePlugin

# They bound what one batch can take of the device's memory.
_MOST_PIXELS = 13_000_000
_MOST_ASPECT = 4
_MOST_BYTES = 8 << 20


class PlainJpeg(bytes):
    """The bytes of a JPEG that needs nothing but decoding, with their fingerprint.

    The type records the check, so that no other process or thread need repeat it.
    """

    fingerprint: int
    subsampled_edge: float
    """Its shorter edge if its colour is subsampled, and otherwise infinite."""


def file_fingerprint(data: bytes) -> int:
    """A signed 64-bit hash of a file's bytes."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)


def as_plain_jpeg(data: bytes, max_pixels: int) -> PlainJpeg | None:
    """`data` as a `PlainJpeg`, or None if it is not one."""
    if isinstance(data, PlainJpeg):
        return data
    if not (image := _open_if_plain(data, max_pixels)):
        return None
    plain = PlainJpeg(data)
    plain.fingerprint = file_fingerprint(data)
    is_subsampled = len({(across, down) for _, across, down, _ in image.layer}) > 1
    plain.subsampled_edge = min(image.size) if is_subsampled else math.inf
    return plain


def _open_if_plain(data: bytes, max_pixels: int) -> JpegImagePlugin.JpegImageFile | None:
    """The header of a whole, upright JPEG, grey or in colour, and of a usual size.

    Anything else is left to Pillow.
    """
    if not (data.startswith(b"\xff\xd8\xff") and data.endswith(b"\xff\xd9")):
        return None
    try:
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    except Exception:  # Pillow will name the cause when it is asked to decode.
        return None
    shorter, longer = sorted(image.size)
    is_usual = (
        shorter * longer <= min(max_pixels, _MOST_PIXELS) and longer <= _MOST_ASPECT * shorter
    )
    # An Adobe marker may declare colour spaces that decoders read differently.
    is_ycbcr = image.mode in ("L", "RGB") and image.info.get("adobe_transform", 1) == 1
    return image if is_upright and is_usual and is_ycbcr and len(data) <= _MOST_BYTES else None
