"""The photos that scikit-image ships, and endless crops of them for the demo."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from numpy.random import Generator
from PIL import Image

from trustlora.datasets.folders import read_image

CAT = "chelsea.png"
_STRANGERS = (
    *("brick.png", "coffee.png", "coins.png", "grass.png", "gravel.png", "ihc.png"),
    *("hubble_deep_field.jpg", "moon.png", "page.png", "retina.jpg", "text.png"),
)


def shipped_photo(name: str) -> Path:
    return Path(str(distribution("scikit-image").locate_file(f"skimage/data/{name}")))


def a_cat(random: Generator) -> Image.Image:
    return _crop(CAT, random, smallest=0.7)


def a_stranger(random: Generator) -> Image.Image:
    return _crop(_STRANGERS[random.integers(len(_STRANGERS))], random, smallest=0.3)


@cache
def _photo(name: str) -> Image.Image:
    return read_image(shipped_photo(name))


def _crop(name: str, random: Generator, smallest: float) -> Image.Image:
    photo = _photo(name)
    side = int(min(photo.size) * random.uniform(smallest, 1))
    left, top = (int(random.integers(edge - side + 1)) for edge in photo.size)
    crop = photo.crop((left, top, left + side, top + side))
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop
