import pytest
from PIL import Image

from tests.support.pictures import noise
from trustlora.images import rgb


def pictures():
    colour, grey = noise(23, 17), noise(23, 17, 1).convert("L")
    layer = Image.merge("RGBA", (*colour.split(), grey))
    yield from (layer, layer.convert("LA"), layer.quantize(), layer.quantize().convert("PA"))
    for keyed in (colour, grey, colour.quantize()):
        keyed = keyed.copy()
        keyed.info["transparency"] = keyed.getpixel((20, 15))
        yield keyed


@pytest.mark.parametrize("tile", [10, 100])
@pytest.mark.parametrize("picture", list(pictures()), ids=lambda picture: picture.mode)
def test_tiles_give_the_pixels_of_the_whole(monkeypatch, picture, tile):
    whole, sizes, convert = rgb.to_rgb(picture), [], rgb._on_white

    def noted(part):
        sizes.append(part.width * part.height)
        return convert(part)

    monkeypatch.setattr(rgb, "_TILE_PIXELS", tile)
    monkeypatch.setattr(rgb, "_on_white", noted)
    assert rgb.to_rgb(picture).tobytes() == whole.tobytes()
    assert max(sizes) <= tile
