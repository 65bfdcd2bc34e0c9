"""Synthetic outliers: images of none of the classes, made from images of the classes.

They keep the task's colours and optics, so that a network cannot tell them apart by those alone.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter

from trustlora.datasets.views import UNKNOWN, Examples
from trustlora.images.preprocess import Pixels


def _blend(first: Pixels, second: Pixels, random: Generator) -> Pixels:
    """A blend of about half of each of two classes."""
    share = random.uniform(0.4, 0.6)
    return (share * first + (1 - share) * second).round().astype(np.uint8)


def _patchwork(first: Pixels, second: Pixels, random: Generator) -> Pixels:
    """Turned tiles of two classes: the textures stay, and the shapes go."""
    size = len(first)
    side = max(size // int(random.integers(3, 7)), 1)
    count = -(-size // side)

    def tile() -> Pixels:
        top, left = random.integers(0, size - side + 1, size=2)
        source = first if random.random() < 0.5 else second
        return np.rot90(source[top : top + side, left : left + side], int(random.integers(4)))

    rows = [np.concatenate([tile() for _ in range(count)], axis=1) for _ in range(count)]
    return np.ascontiguousarray(np.concatenate(rows)[:size, :size])


def _swap_spectrum(first: Pixels, second: Pixels, random: Generator) -> Pixels:
    """The two images' mean amplitudes under random phases: a cloud with their statistics."""
    spectra = np.fft.rfft2(np.stack([first, second]), axes=(1, 2))
    phases = np.angle(np.fft.rfft2(random.normal(size=first.shape[:2])))[:, :, None]
    phases[0, 0] = 0
    cloud = np.abs(spectra).mean(axis=0) * np.exp(1j * (np.angle(spectra[0]) + phases))
    return np.fft.irfft2(cloud, first.shape[:2], axes=(0, 1)).clip(0, 255).astype(np.uint8)


def _foreign_shapes(first: Pixels, second: Pixels, random: Generator) -> Pixels:
    """Blots in the images' own colours, on a background with nothing left in it."""
    size = len(first)
    canvas = Image.fromarray(first).filter(ImageFilter.GaussianBlur(size / 6))
    pen = ImageDraw.Draw(canvas)
    for _ in range(random.integers(1, 6)):
        shade = second[tuple(random.integers(size, size=2))] * random.uniform(0.3, 1.9)
        colour = tuple(shade.clip(0, 255).astype(int).tolist())
        centre, reach = random.uniform(0, size, 2), random.uniform(0.05, 0.35, 2) * size
        pen.ellipse([*(centre - reach), *(centre + reach)], colour)
    return np.asarray(canvas.filter(ImageFilter.GaussianBlur(size / 150)))


_MAKERS: tuple[Callable[[Pixels, Pixels, Generator], Pixels], ...] = (
    _blend,
    _patchwork,
    _swap_spectrum,
    _foreign_shapes,
)


def synthesise_outliers(examples: Examples, count: int, seed: int) -> Examples:
    """`count` new views in the examples' file, each from two images of different classes."""
    random = np.random.default_rng([seed, 4])
    members = [examples.indices[examples.labels == c] for c in np.unique(examples.labels)]
    indices = []
    for number in range(count):
        pair = random.choice(len(members), 2, replace=len(members) < 2)
        first, second = (examples.file[random.choice(members[c])] for c in pair)
        # Within one class, a blend or a patchwork would still be that class.
        makers = _MAKERS if len(members) > 1 else _MAKERS[2:]
        indices.append(examples.file.append(makers[number % len(makers)](first, second, random)))
    return Examples.ungrouped(examples.file, np.array(indices, np.int64), np.full(count, UNKNOWN))
