"""Image decoding: from bytes to an upright 8-bit RGB image, as a viewer would show it."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import pillow_heif
from PIL import (
    ExifTags,
    GifImagePlugin,
    Image,
    ImageFile,
    ImageOps,
    TiffImagePlugin,
    UnidentifiedImageError,
)

from trustlora.errors import InvalidImage, TooLarge
from trustlora.images import png
from trustlora.images.cost import cost_of, decoding_cost, webp_cost
from trustlora.images.netpbm import open_wide_netpbm
from trustlora.images.preprocess import REDUCTION, Pixels, Preprocessing, Reduction
from trustlora.images.rgb import to_rgb
from trustlora.images.sample_range import Extent, ImageWarning, SampleRange
from trustlora.images.samples import SampleReader
from trustlora.images.tiff import is_tiff, open_tiff, suits_pillow
from trustlora.images.unfinished_jpeg import load_unfinished
from trustlora.settings import MAX_IMAGE_PIXELS, MIB


class _StillGif(GifImagePlugin.GifImageFile):
    """A GIF reader for the first frame. Pillow's fills a canvas for the second as it opens."""

    @property
    def disposal_method(self) -> int:
        return 0

    @disposal_method.setter
    def disposal_method(self, _: int) -> None:
        pass


pillow_heif.register_heif_opener()
Image.register_open("STILL GIF", _StillGif, lambda start: start[:6] in (b"GIF87a", b"GIF89a"))

warnings.simplefilter("ignore", Image.DecompressionBombWarning)

# glibc takes Pillow's usual 16 MiB blocks from a thread's heap, clears them while the GIL is held,
# and may keep them. Blocks of this size come clear from the system, and go back to it.
Image.core.set_block_size(64 * MIB)  # type: ignore[attr-defined]

# An allow-list, since some of Pillow's other readers run external programs (EPS runs Ghostscript).
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF")
_READERS = tuple("STILL GIF" if name == "GIF" else name for name in _FORMATS)
_JPEGS = ("JPEG", "MPO")
_WARNING = "trustlora.warning"


def decode(
    data: bytes,
    max_pixels: int | None = MAX_IMAGE_PIXELS,
    enough_edge: int | None = None,
    sample_range: SampleRange | None = None,
) -> Image.Image:
    """The first frame of `data`. Too many pixels are refused from the header alone.

    With `enough_edge` a large JPEG may come out smaller, though no edge under that. A
    `max_pixels` of None is for a file that has been checked, and leaves the limit as it is.
    `sample_range` is that of the model which is to see the picture.
    """
    return EncodedImage(data, max_pixels, enough_edge).decode(sample_range)


def decode_view(
    data: bytes, steps: Preprocessing, max_pixels: int | None = MAX_IMAGE_PIXELS
) -> Pixels:
    """A model's view of an image file."""
    return steps.view(decode(data, max_pixels, None, steps.sample_range))


def image_warning(picture: Image.Image) -> ImageWarning | None:
    """Any doubt about the scale on which `decode` read a picture."""
    return picture.info[_WARNING]


class FileType(NamedTuple):
    """What kind of file an image is, for a reply and for a name on disk."""

    media_type: str
    suffix: str


def file_type(data: bytes) -> FileType:
    """The type of an image that has been decoded before."""
    name = "TIFF" if is_tiff(data) else "PNG" if data.startswith(png.SIGNATURE) else None
    name = name or str(Image.open(io.BytesIO(data), formats=_READERS).format)
    name = "JPEG" if name == "MPO" else name
    return FileType(Image.MIME[name], ".jpg" if name == "JPEG" else f".{name.lower()}")


class _Opened(NamedTuple):
    """An image of 8 bits at most, which Pillow has opened."""

    image: ImageFile.ImageFile
    full_size: tuple[int, int]
    reduction: Reduction | None


class EncodedImage:
    """An image file whose cost can be asked before it is decoded, for one reading of its header.

    The arguments are those of `decode`, and every method may raise its errors.
    """

    def __init__(self, data: bytes, max_pixels: int | None, enough_edge: int | None) -> None:
        self._data, self._max_pixels, self._enough_edge = data, max_pixels, enough_edge
        self._opened: _Opened | SampleReader | None = None

    def cost(self) -> int:
        """The memory that decoding will take, in pixels (see `trustlora.images.cost`)."""
        if cost := webp_cost(self._data, self._max_pixels or MAX_IMAGE_PIXELS):
            return cost
        with self._refusing():
            opened = self._opened = self._opened or self._open(self._data)
            if isinstance(opened, SampleReader):
                return cost_of(opened.size, opened.buffers)
            return decoding_cost(opened.image, self._data, opened.full_size)

    def decode(self, sample_range: SampleRange | None = None) -> Image.Image:
        """The first frame, of which this object keeps nothing."""
        warning = reduction = None
        with self._refusing():
            opened, self._opened = self._opened or self._open(self._data), None
            if isinstance(opened, SampleReader):
                picture, warning = opened.read().to_rgb(sample_range)
            else:
                picture, reduction = self._load(opened.image), opened.reduction
            picture = to_rgb(_upright(picture))
        picture.info |= {REDUCTION: reduction, _WARNING: warning}
        return picture

    def undeclared_extent(self) -> Extent | None:
        """Where the values lie, if they have more than 8 bits and the file declares no range."""
        with self._refusing():
            if not isinstance(opened := self._open(self._data), SampleReader):
                return None
            samples = opened.read()
            return None if samples.declared else samples.extent

    def _open(self, data: bytes) -> _Opened | SampleReader:
        # The check must be Pillow's own, since some readers allocate as they open. It warns at this
        # number and refuses at twice it.
        if self._max_pixels is not None:
            Image.MAX_IMAGE_PIXELS = math.ceil(self._max_pixels / 2)
        parts = png.split_png(data) if data.startswith(png.SIGNATURE) else None
        try:
            image = Image.open(io.BytesIO(parts.data if parts else data), formats=_READERS)
        except (OSError, ValueError):
            if not is_tiff(data):
                raise
            return open_tiff(data, self._max_pixels)
        if isinstance(image, TiffImagePlugin.TiffImageFile) and not suits_pillow(image):
            return open_tiff(data, self._max_pixels)
        if image.format == "PPM" and (reader := open_wide_netpbm(image, data)):
            return reader
        if parts:
            if image.tile and str(image.tile[0].args).endswith(";16B"):
                return png.open_16_bit_png(parts, image.size)
            image.info |= parts.info
        full_size = image.size
        reduction = _reduce(image, self._enough_edge) if self._enough_edge else None
        return _Opened(image, full_size, reduction)

    def _load(self, image: ImageFile.ImageFile) -> Image.Image:
        try:
            return _loaded(image)
        except OSError as error:
            if image.format not in _JPEGS:
                raise
            failure = error.with_traceback(None)  # Its frames hold the decoder's buffers.
        image.close()

        def load(data: bytes) -> Image.Image:
            opened = self._open(data)
            assert isinstance(opened, _Opened)
            return _loaded(opened.image)

        if whole := load_unfinished(self._data, load):
            return whole
        raise OSError(*failure.args)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (InvalidImage, TooLarge):
            raise
        except Exception as error:
            raise self._refusal(error) from error

    def _refusal(self, error: Exception) -> InvalidImage | TooLarge:
        if not self._data:
            return InvalidImage("The image is empty (0 bytes).")
        if isinstance(error, Image.DecompressionBombError):
            return TooLarge(
                f"The image has over {self._max_pixels or MAX_IMAGE_PIXELS:,} pixels. "
                "Shrink it, or raise --max-image-pixels."
            )
        if not isinstance(error, UnidentifiedImageError):
            # Decoders signal damage with nearly every exception type.
            return InvalidImage(f"The image is damaged and cannot be decoded: {str(error)[:200]}")
        if self._data.startswith(b"\xff\xd8\xff"):
            return InvalidImage(
                "The JPEG's header is damaged, or it has more than 8 bits a sample. "
                "Save such a picture as PNG or TIFF."
            )
        return InvalidImage(f"Not an image in a known format ({', '.join(_FORMATS)}).")


def _reduce(image: Image.Image, enough_edge: int) -> Reduction | None:
    """Has libjpeg skip the detail that resizing would remove, and returns the reduction if any."""
    if image.format not in _JPEGS or min(image.size) < 2 * enough_edge:
        return None
    width, height = image.size
    try:
        turn = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Then it is not turned either.
        turn = 1
    drafted = image.draft(None, (enough_edge, enough_edge))
    if not drafted:
        return None
    scale = width / drafted[1][2]
    # The last row and column stand for fewer pixels, and turning may bring them to the front.
    spare = image.width - width / scale, image.height - height / scale
    if turn in (5, 6, 7, 8):
        (width, height), spare = (height, width), spare[::-1]
    left, top = spare[0] * (turn in (2, 3, 6, 7)), spare[1] * (turn in (3, 4, 7, 8))
    return Reduction((width, height), scale, (left, top))


def _loaded(image: ImageFile.ImageFile) -> Image.Image:
    """Decodes the pixels, and keeps a PNG's transparent colour on their scale."""
    packing = image.tile[0].args if image.format == "PNG" and image.tile else None
    image.load()
    key = image.info.get("transparency")
    if isinstance(key, int) and packing in ("L;2", "L;4"):
        top = 3 if packing == "L;2" else 15
        image.info["transparency"] = key * 255 // top if key <= top else key
    return image


def _upright(image: Image.Image) -> Image.Image:
    with contextlib.suppress(Exception):  # Damaged EXIF is no reason to refuse sound pixels.
        ImageOps.exif_transpose(image, in_place=True)
    return image
