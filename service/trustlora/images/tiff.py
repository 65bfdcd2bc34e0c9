"""The reader of the TIFFs that Pillow cuts to 8 bits, misreads or does not know, with tifffile."""

import io
import logging
import math
import re
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from trustlora.errors import InvalidImage, TooLarge
from trustlora.images.cost import most_buffer_bytes
from trustlora.images.sample_range import SampleRange
from trustlora.images.samples import Mode, SampleReader, Samples
from trustlora.settings import MIB

# These unpack into a buffer of the strip's size. An image codec would choose its own size.
_COMPRESSIONS = {
    *(COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.ZSTD),
    *(COMPRESSION.DEFLATE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.LZMA),
}
_COLOURS: dict[int, Mode] = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
}
_MOST_TAG_BYTES = 8 * MIB
_MOST_SEGMENTS = 1 << 18
# A strip is held unpacked, in this machine's byte order, and with its predictor undone.
_SEGMENT_COPIES = 3
_GDAL_NODATA = 42113
_OME_BITS = re.compile(r'<(?:\w+:)?Pixels [^<>]{0,2000}?SignificantBits="(\d\d?)"')

# It logs each fault that it finds in a file. The caller is told of those that matter.
logging.getLogger("tifffile").disabled = True


def is_tiff(data: bytes) -> bool:
    return data.startswith(tuple(TiffImagePlugin.PREFIXES))


def suits_pillow(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Whether Pillow reads a TIFF that it has opened rightly, and at its full depth."""
    tags = image.tag_v2
    is_unsigned = set(tags.get(Tag.SampleFormat, (1,))) == {1}
    # Pillow takes a plane's layout from one letter of the pixel's, which loses any detail.
    has_odd_planes = (
        tags.get(Tag.PlanarConfiguration) == 2
        and image.mode not in ("1", "P", "PA", "YCbCr", "LAB")
        and tags.get(Tag.Compression, 1) in _COMPRESSIONS
        and (tags.get(Tag.PhotometricInterpretation) == 0 or any(tags.get(Tag.ExtraSamples, ())))
    )
    return is_unsigned and max(tags.get(Tag.BitsPerSample, (1,))) <= 8 and not has_odd_planes


def open_tiff(data: bytes, max_pixels: int | None) -> SampleReader:
    """A reader of the first page. All that is refused for its size or kind is refused here."""
    file = _MeteredFile(data, _MOST_TAG_BYTES)
    # For these makers' files it would read every page's tags.
    page = tifffile.TiffFile(file, is_lsm=False, is_ndpi=False, is_scanimage=False).pages.first
    size = int(page.imagewidth), int(page.imagelength)
    if max_pixels and math.prod(size) > max_pixels:
        raise Image.DecompressionBombError
    mode = _mode(page)
    assert page.dtype is not None
    segments, segment_bytes = math.prod(page.chunked), math.prod(page.chunks) * page.dtype.itemsize
    # Tiles are counted whole, since they are unpacked whole even where they overhang the image.
    buffers = (segments + _SEGMENT_COPIES * (not page.is_final)) * segment_bytes
    if max_pixels and buffers > most_buffer_bytes(max_pixels):
        raise TooLarge(
            f"The TIFF would take {buffers // MIB:,} MiB to unpack. "
            "Shrink it, save it in smaller strips, or raise --max-image-pixels."
        )
    if segments > _MOST_SEGMENTS:
        raise TooLarge(f"The TIFF has {segments:,} strips or tiles. Save it in larger ones.")
    # tifffile would fill their places with zeros.
    for numbers in (page.dataoffsets, page.databytecounts):
        if len(numbers) < segments or not all(numbers[:segments]):
            raise ValueError("some of its strips or tiles are missing")

    def read() -> Samples:
        file.allowance = _MOST_TAG_BYTES + 2 * len(data)
        return _samples(page, mode)

    return SampleReader(size, buffers + len(data), read)


class _MeteredFile(io.BytesIO):
    """A file that gives only so many bytes, since any number of tags or strips can share some."""

    def __init__(self, data: bytes, allowance: int) -> None:
        super().__init__(data)
        self.allowance = allowance
        self._length = len(data)

    def read(self, size: int | None = -1, /) -> bytes:
        self._spend(self._length if size is None or size < 0 else size)
        return super().read(size)

    def readinto(self, buffer: Any, /) -> int:
        self._spend(memoryview(buffer).nbytes)
        return super().readinto(buffer)

    def _spend(self, size: int) -> None:
        self.allowance -= max(min(size, self._length - self.tell()), 0)
        if self.allowance < 0:
            raise TooLarge("The TIFF's tags are too large, or its strips overlap. Save it again.")


def _mode(page: TiffPage) -> Mode:
    """What a page's channels are. Raises `InvalidImage` for a kind that is not read."""

    def unsupported(kind: str, cure: str) -> InvalidImage:
        return InvalidImage(f"This TIFF cannot be read, since it has {kind}. Save it {cure}.")

    if min(page.shaped) < 1 or min(page.chunks) < 1:
        raise ValueError("it declares no pixels")
    if (
        page.dtype is None
        or page.dtype.kind not in "buif"
        or not isinstance(page.bitspersample, int)
    ):
        kind = f"{page.bitspersample}-bit samples of the format {_name(page.sampleformat)}"
        raise unsupported(kind, "as integers or floats")
    if page.bitspersample == 24 and page.dtype.kind != "f":
        # libtiff follows the file's byte order in them, and tifffile does not.
        raise unsupported("24-bit integers, whose byte order varies by program", "with 32 bits")
    if (mode := _COLOURS.get(page.photometric)) is None:
        raise unsupported(f"the colour space {_name(page.photometric)}", "as grey or RGB")
    if page.compression not in _COMPRESSIONS:
        kind = f"{_name(page.compression)} compression at {page.bitspersample} bits"
        raise unsupported(kind, "with LZW or Deflate")
    if page.imagedepth != 1 or page.tiledepth != 1:
        raise unsupported("three dimensions", "as one slice")
    extra = page.samplesperpixel - len(mode)
    if extra < 0:
        raise ValueError(f"it has too few channels for {mode}")
    if mode == "L" and extra > 1:
        raise unsupported(f"{extra + 1} channels and does not say which are colours", "as RGB")
    # A fourth channel that is not described is alpha, as Pillow has it.
    first = (*page.extrasamples, EXTRASAMPLE.UNASSALPHA)[0]
    if not extra or mode == "CMYK" or first == EXTRASAMPLE.UNSPECIFIED:
        return mode
    if first == EXTRASAMPLE.ASSOCALPHA:
        return "La" if mode == "L" else "RGBa"
    return "LA" if mode == "L" else "RGBA"


def _name(code: Any) -> str:
    return str(getattr(code, "name", code))[:40]


def _samples(page: TiffPage, mode: Mode) -> Samples:
    planes = page.asarray(squeeze=False, maxworkers=1, buffersize=MIB)[:, 0]
    values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    values = values.view(np.uint8) if values.dtype == bool else values
    info = {"xmp": xmp} if isinstance(xmp := page.tags.valueof(Tag.XMLPacket), bytes) else {}
    if (turn := page.tags.valueof(Tag.Orientation)) in range(1, 9):
        exif = Image.Exif()
        exif[Tag.Orientation] = int(turn)
        info["exif"] = exif.tobytes()
    samples = Samples(
        values,
        mode,
        # With no such tag, tifffile takes zero for white, which no camera means.
        white_is_zero=page.tags.valueof(Tag.PhotometricInterpretation) == PHOTOMETRIC.MINISWHITE,
        blank=page.nodata if _GDAL_NODATA in page.tags else None,
        takes_high_byte=len(mode) > 2,
        info=info,
    )
    # Some programs write the same tags whatever the pixels are.
    stated = (own for own in _stated_ranges(page, values) if own.holds(samples.extent.top))
    return replace(samples, declared=next(stated, None) or _range_of_depth(page, mode))


def _stated_ranges(page: TiffPage, values: NDArray[Any]) -> list[SampleRange]:
    """The ranges that tags give, less those that only repeat the type's or the pixels' own."""

    def number(tag: int) -> float | None:
        value = np.ravel(page.tags.valueof(tag, ()))
        is_number = value.size and value.dtype.kind in "uif" and abs(float(value[0])) < 2**65
        return float(value[0]) if is_number else None

    ranges, is_float = [], values.dtype.kind == "f"
    full = 2**page.bitspersample - 1
    black, white = number(Tag.SMinSampleValue) or 0, number(Tag.SMaxSampleValue)
    if white is not None and black < white and (black, white) != (0, full):
        ends = [float(end.reduce(values, None)) for end in (np.fmin, np.fmax)]
        is_statistic = math.isclose(white, ends[1], rel_tol=1e-5) and (
            not black or math.isclose(black, ends[0], rel_tol=1e-5)
        )
        if not is_statistic or (_is_a_depth(white) and black in (0, -white, -white - 1)):
            ranges.append(SampleRange(black=black, white=white, is_float=is_float))
    if values.dtype.kind == "u":
        bits = _OME_BITS.search(page.description)
        # The standard makes MaxSampleValue a statistic, but cameras put their depth in it.
        for white in (number(Tag.MaxSampleValue), bits and 2 ** int(bits[1]) - 1):
            if white and 255 <= white < full and _is_a_depth(white):
                ranges.append(SampleRange(white=white))
    return ranges


def _is_a_depth(white: float) -> bool:
    return white >= 1 and math.log2(white + 1).is_integer()


def _range_of_depth(page: TiffPage, mode: Mode) -> SampleRange | None:
    """The range of BitsPerSample, unless that is only the size of a container for fewer bits."""
    assert page.dtype is not None
    bits = page.bitspersample
    if page.dtype.kind == "f" or (bits in (16, 32, 64) and mode != "CMYK"):
        return None
    black = -(2 ** (bits - 1)) if page.dtype.kind == "i" else 0
    return SampleRange(black=black, white=black + 2**bits - 1)
