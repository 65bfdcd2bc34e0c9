"""Conversion of Pillow's 8-bit modes to RGB, with one copy of the image at most."""

from collections.abc import Iterator

from PIL import Image

# The steps between two modes copy their input, some with the GIL held, so they get a tile each.
_TILE_PIXELS = 1 << 18


def to_rgb(image: Image.Image) -> Image.Image:
    """`image` as a viewer would show it on white. Opaque RGB is returned as it is."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.width * image.height <= _TILE_PIXELS:
        return _on_white(image)
    result = Image.new("RGB", image.size, None)
    for box in tiles(image.size):
        result.paste(_on_white(image.crop(box)), box)
    return result


def tiles(size: tuple[int, int]) -> Iterator[tuple[int, int, int, int]]:
    """Boxes that cover an image, each small enough to copy freely."""
    width, height = size
    across = min(width, _TILE_PIXELS)
    down = _TILE_PIXELS // across
    for top in range(0, height, down):
        for left in range(0, width, across):
            yield left, top, min(left + across, width), min(top + down, height)


def _on_white(tile: Image.Image) -> Image.Image:
    if tile.mode == "La":  # Pillow converts it to nothing else.
        tile = tile.convert("LA")
    layer = tile if tile.mode == "RGBA" else tile.convert("RGBA")
    result = Image.new("RGB", layer.size, "white")
    result.paste(layer, mask=layer)
    return result
