"""Conversion of any of Pillow's modes to 8-bit RGB, with one copy of the image at most."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_WIDE_MODES = {"I", "F", "I;16", "I;16B", "I;16L", "I;16N"}
# The steps between two modes copy their input, some with the GIL held, so they get a tile each.
_TILE_PIXELS = 1 << 18

_Box = tuple[int, int, int, int]


def to_rgb(image: Image.Image) -> Image.Image:
    """`image` as a viewer would show it on white. Opaque RGB is returned as it is."""
    if image.mode not in _WIDE_MODES and not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = _white_level(image) if image.mode in _WIDE_MODES else None
    if image.width * image.height <= _TILE_PIXELS:
        return _convert(image, white)
    result = Image.new("RGB", image.size, None)
    for box in _tiles(image):
        result.paste(_convert(image.crop(box), white), box)
    return result


def _tiles(image: Image.Image) -> Iterator[_Box]:
    across = min(image.width, _TILE_PIXELS)
    down = _TILE_PIXELS // across
    for top in range(0, image.height, down):
        for left in range(0, image.width, across):
            yield left, top, min(left + across, image.width), min(top + down, image.height)


def _convert(tile: Image.Image, white: int | None) -> Image.Image:
    if white:
        return _narrow(tile, white).convert("RGB")
    layer = tile if tile.mode == "RGBA" else tile.convert("RGBA")
    result = Image.new("RGB", layer.size, "white")
    result.paste(layer, mask=layer)
    return result


def _white_level(image: Image.Image) -> int:
    """The value that stands for white in wide grey. Floats do not say, so their largest decides."""
    if image.mode != "F":
        return 65535
    top = max(_levels(np.asarray(image.crop(box))).max() for box in _tiles(image))
    return 1 if top <= 1 else 255 if top <= 255 else 65535


def _levels(values: NDArray[np.generic]) -> NDArray[np.float32]:
    return np.nan_to_num(values.astype(np.float32), copy=False)


def _narrow(tile: Image.Image, white: int) -> Image.Image:
    """Scale wide grey to 8 bits, where Pillow's `convert` would clip it."""
    values = np.asarray(tile)
    levels = _levels(values)
    if white == 65535:
        levels /= 257
    elif white == 1:
        levels *= 255
    grey = levels.round().clip(0, 255).astype(np.uint8)
    if "transparency" in tile.info:
        grey[values == tile.info["transparency"]] = 255
    return Image.fromarray(grey)
