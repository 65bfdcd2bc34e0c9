"""Image decoding: from bytes to an upright 8-bit RGB image, as a viewer would show it."""

import contextlib
import io
import math
import warnings

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from trustlora.errors import InvalidImage, TooLarge
from trustlora.images.preprocess import REDUCTION, Reduction
from trustlora.settings import MAX_IMAGE_PIXELS

pillow_heif.register_heif_opener()

warnings.simplefilter("ignore", Image.DecompressionBombWarning)

# An allow-list, since some of Pillow's other readers run external programs (EPS runs Ghostscript).
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF")
_WIDE_MODES = {"I", "F", "I;16", "I;16B", "I;16L", "I;16N"}


def decode(
    data: bytes, max_pixels: int | None = MAX_IMAGE_PIXELS, enough_edge: int | None = None
) -> Image.Image:
    """The first frame of `data`. Too many pixels are refused from the header alone.

    With `enough_edge` a large JPEG may come out smaller, though no edge under that. A
    `max_pixels` of None is for a file that has been checked, and leaves the limit as it is.
    """
    if not data:
        raise InvalidImage("The image is empty (0 bytes).")
    # The check must be Pillow's own, since some readers allocate as they open. It warns at this
    # number and refuses at twice it.
    if max_pixels is not None:
        Image.MAX_IMAGE_PIXELS = math.ceil(max_pixels / 2)
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        reduction = _reduce(image, enough_edge) if enough_edge else None
        _load(image)
        picture = _to_rgb(_upright(image))
        picture.info[REDUCTION] = reduction
        return picture
    except Image.DecompressionBombError:
        raise TooLarge(
            f"The image has over {max_pixels or MAX_IMAGE_PIXELS:,} pixels. "
            "Shrink it, or raise --max-image-pixels."
        ) from None
    except UnidentifiedImageError:
        raise InvalidImage(f"Not an image in a known format ({', '.join(_FORMATS)}).") from None
    except Exception as error:  # Decoders signal damage with nearly every exception type.
        raise InvalidImage(f"The image is damaged and cannot be decoded: {error}") from error


def _reduce(image: Image.Image, enough_edge: int) -> Reduction | None:
    """Has libjpeg skip the detail that resizing would remove, and returns the reduction if any."""
    if image.format not in ("JPEG", "MPO") or min(image.size) < 2 * enough_edge:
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


def _load(image: ImageFile.ImageFile) -> None:
    """Decode the pixels, and keep a PNG's transparent colour on their scale."""
    packing = image.tile[0].args if image.format == "PNG" and image.tile else None
    image.load()
    key = image.info.get("transparency")
    if isinstance(key, int) and packing in ("L;2", "L;4"):
        top = 3 if packing == "L;2" else 15
        image.info["transparency"] = key * 255 // top if key <= top else key
    elif isinstance(key, tuple) and packing == "RGB;16B":
        image.info["transparency"] = tuple(channel >> 8 for channel in key)


def _upright(image: Image.Image) -> Image.Image:
    with contextlib.suppress(Exception):  # Damaged EXIF is no reason to refuse sound pixels.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in _WIDE_MODES:
        image = _narrow(image)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _narrow(image: Image.Image) -> Image.Image:
    """Scale wide grey to 8 bits, where Pillow's `convert` would clip it."""
    values = np.asarray(image)
    levels = np.nan_to_num(values.astype(np.float32), copy=False)
    if image.mode != "F" or levels.max() > 255:
        levels /= 257
    elif levels.max() <= 1:
        levels *= 255
    grey = levels.round().clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
