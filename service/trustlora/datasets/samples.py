"""The sample photos that the package ships, and random crops of them for the demo."""

from functools import cache
from pathlib import Path

from numpy.random import Generator
from PIL import Image

from trustlora.datasets.folders import read_image

CAT = "chelsea.png"
_STRANGERS = (
    *("brick.jpg", "cell.jpg", "clock.jpg", "coffee.png", "galaxies.jpg"),
    *("grass.jpg", "gravel.jpg", "retina.jpg", "text.jpg"),
)


def shipped_photo(name: str) -> Path:
    """The path of a sample photo. `photos/CREDITS.md` lists them."""
    return Path(__file__).resolve().with_name("photos") / name


def a_cat(random: Generator) -> Image.Image:
    """A random square crop of the cat, which is of one of the starter's classes."""
    return _crop(CAT, random, smallest=0.7)


def a_coffee(random: Generator) -> Image.Image:
    """A random square crop of the cup of coffee, which the demo teaches the starter."""
    return _crop("coffee.png", random, smallest=0.5)


def a_stranger(random: Generator) -> Image.Image:
    """A random square crop of a photo that shows none of the starter's classes."""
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
