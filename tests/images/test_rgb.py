import numpy as np
import pytest
from PIL import Image

from tests.support.pictures import noise
from trustlora.images import rgb


def pictures():
    colour, grey = noise(23, 17), noise(23, 17, 1).convert("L")
    levels = np.asarray(grey)
    layer = Image.merge("RGBA", (*colour.split(), grey))
    yield from (layer, layer.convert("LA"), layer.quantize(), layer.quantize().convert("PA"))
    for keyed in (colour, grey, colour.quantize(), Image.fromarray(levels * np.uint16(257))):
        keyed = keyed.copy()
        keyed.info["transparency"] = keyed.getpixel((20, 15))
        yield keyed
    yield Image.fromarray(levels * np.int32(300) - 999)
    for top in (1, 255, 65535):
        # One pixel, in the last tile, sets the scale of all.
        floats = levels / np.float32(256)
        floats[0, 0], floats[-1, -1] = np.nan, top
        yield Image.fromarray(floats)


@pytest.mark.parametrize("tile", [10, 100])
@pytest.mark.parametrize("picture", list(pictures()), ids=lambda picture: picture.mode)
def test_tiles_give_the_pixels_of_the_whole(monkeypatch, picture, tile):
    whole, sizes, convert = rgb.to_rgb(picture), [], rgb._convert

    def noted(part, white):
        sizes.append(part.width * part.height)
        return convert(part, white)

    monkeypatch.setattr(rgb, "_TILE_PIXELS", tile)
    monkeypatch.setattr(rgb, "_convert", noted)
    assert rgb.to_rgb(picture).tobytes() == whole.tobytes()
    assert max(sizes) <= tile
