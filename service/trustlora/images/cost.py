"""The memory that decoding an image takes, estimated from its header and counted in pixels."""

import math

from PIL import Image, ImageFile, JpegImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from trustlora.settings import MIB

BYTES_PER_PIXEL = 8
"""What one pixel of cost stands for: Pillow's four bytes, and one copy to turn or convert them."""

# Row pointers, line buffers and a filter's weights outweigh the pixels of a very thin image.
_BYTES_PER_EDGE_PIXEL = 64
# These readers keep whole frames of their own beside Pillow's.
_READER_BYTES_PER_PIXEL = {"WEBP": 12, "AVIF": 16, "HEIF": 12}
# Pillow's decoders that are written in Python gather the whole frame, and then copy it.
_PYTHON_DECODER_BYTES_PER_PIXEL = 8


def decoding_cost(image: ImageFile.ImageFile, data: bytes, full_size: tuple[int, int]) -> int:
    """The cost of an opened image, whose size was `full_size` before any reduction."""
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        buffers = _jpeg_buffers(image, data, full_size)
    elif isinstance(image, TiffImagePlugin.TiffImageFile):
        buffers = _tiff_buffers(image)
    elif image.format in _READER_BYTES_PER_PIXEL:
        buffers = _reader_buffers(image.format, image.size, data)
    elif image.tile and image.tile[0].codec_name in Image.DECODERS:
        buffers = _PYTHON_DECODER_BYTES_PER_PIXEL * math.prod(image.size)
    else:
        buffers = 0
    return cost_of(image.size, buffers)


def webp_cost(data: bytes, max_pixels: int) -> int | None:
    """The cost of a WebP within the limit, without its reader, which allocates as it opens."""
    size = _webp_size(data)
    if size is None or math.prod(size) > max_pixels:
        return None
    return cost_of(size, _reader_buffers("WEBP", size, data))


def most_buffer_bytes(max_pixels: int) -> int:
    """What a reader may hold for one image: as much as the hungriest does at the limit."""
    return max(max(_READER_BYTES_PER_PIXEL.values()) * max_pixels, 16 * MIB)


def cost_of(size: tuple[int, int], buffers: int) -> int:
    """The cost of an image whose reader holds `buffers` bytes of its own."""
    return math.prod(size) + (buffers + _BYTES_PER_EDGE_PIXEL * sum(size)) // BYTES_PER_PIXEL


def _reader_buffers(kind: str, size: tuple[int, int], data: bytes) -> int:
    return _READER_BYTES_PER_PIXEL[kind] * math.prod(size) + len(data)


def _jpeg_buffers(
    image: JpegImagePlugin.JpegImageFile, data: bytes, full_size: tuple[int, int]
) -> int:
    """A JPEG of several scans keeps two bytes for every sample, however much it is reduced."""
    # The reader has stopped after the first scan's header, whose length tells its components.
    end = image.fp.tell() if image.fp else 0
    has_all_components = data.startswith(b"\xff\xda", end - 8 - 2 * image.layers)
    if has_all_components and not image.info.get("progressive"):
        return 0
    samples = [max(across * down, 1) for _, across, down, _ in image.layer] or [1]
    return 2 * math.prod(full_size) * sum(samples) // max(samples)


def _tiff_buffers(image: TiffImagePlugin.TiffImageFile) -> int:
    """libtiff unpacks a whole strip or tile at the file's own depth, and that can be the image."""
    if not image.use_load_libtiff:
        return 0
    tags = image.tag_v2

    def number(tag: int, default: int) -> int:
        value = tags.get(tag)
        return value if isinstance(value, int) and value > 0 else default

    width, height = number(Tag.ImageWidth, image.width), number(Tag.ImageLength, image.height)
    rows = min(number(Tag.RowsPerStrip, height), height)
    pixels = number(Tag.TileWidth, width) * number(Tag.TileLength, rows)
    bits = int(max(tags.get(Tag.BitsPerSample, (1,)))) * number(Tag.SamplesPerPixel, 1)
    # Some colour spaces are unpacked to four bytes, whatever their depth.
    return pixels * max(bits, 32) // 8


def _webp_size(data: bytes) -> tuple[int, int] | None:
    if not (data.startswith(b"RIFF") and data.startswith(b"WEBP", 8)):
        return None

    def field(start: int, bits: int, skip: int = 0) -> int:
        return (int.from_bytes(data[start : start + 4], "little") >> skip) % (1 << bits)

    match data[12:16]:
        case b"VP8 ":
            return field(26, 14), field(28, 14)
        case b"VP8L":
            return field(21, 14) + 1, field(21, 14, skip=14) + 1
        case b"VP8X":
            return field(24, 24) + 1, field(27, 24) + 1
    return None
