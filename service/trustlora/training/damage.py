"""Broad damage for training: random filters, tones, light and noise.

Each kind is a wide family with random parameters, so that what is learnt is not a list of effects.
"""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage

from trustlora.decision.arrays import Floats
from trustlora.images.preprocess import Pixels

_CHANCE_OF_EACH = 0.5
_WIDEST_BLUR = 0.03
_STRONGEST_NOISE = 0.12


def _blur(image: Floats, random: Generator) -> Floats:
    """An elliptical Gaussian filter of any direction, whose width is a share of the image's."""
    size = len(image)
    rows, columns = fft.fftfreq(size)[:, None], fft.rfftfreq(size)[None]
    angle, widths = random.uniform(0, np.pi), random.uniform(0, _WIDEST_BLUR * size, 2)
    along = rows * np.cos(angle) + columns * np.sin(angle)
    across = columns * np.cos(angle) - rows * np.sin(angle)
    gains = np.exp(-2 * np.pi**2 * ((widths[0] * along) ** 2 + (widths[1] * across) ** 2))
    return _filtered(image, gains)


def _tone(image: Floats, random: Generator) -> Floats:
    """A random rising curve, which may leave out either end of the range."""
    steps = np.append(0, random.dirichlet(np.full(4, 3.0)).cumsum())
    low, high = random.uniform(0, 0.35), random.uniform(0.65, 1)
    return np.interp(image, np.linspace(0, 1, len(steps)), low + (high - low) * steps)


def _veil(image: Floats, random: Generator) -> Floats:
    """Light or shade that varies smoothly over the picture."""
    density = ndimage.zoom(random.uniform(0, 0.5, (3, 3)), len(image) / 3, order=1)[..., None]
    return image + density * (random.random() - image)


def _noise(image: Floats, random: Generator) -> Floats:
    """Noise of random spectrum and tails, in colour or in grey."""
    size = len(image)
    white = random.normal(size=(size, size, random.choice([1, 3, 3])))
    white = np.sign(white) * np.abs(white) ** np.exp(random.uniform(-0.5, 1.5))
    radius = np.hypot(fft.fftfreq(size)[:, None], fft.rfftfreq(size)[None]) + 1 / size
    coloured = _filtered(white, radius ** random.uniform(-0.75, 0.5))
    return image + coloured * random.uniform(0, _STRONGEST_NOISE) / coloured.std()


def _filtered(image: Floats, gains: Floats) -> Floats:
    spectrum = fft.rfft2(image, axes=(0, 1)) * gains[..., None]
    return fft.irfft2(spectrum, image.shape[:2], axes=(0, 1))


def damage(views: Sequence[Pixels], random: Generator) -> list[Pixels]:
    """The views, each with about half of the kinds of damage."""
    damaged = []
    for view in views:
        image: Floats = view / 255
        for kind in (_blur, _tone, _veil, _noise):
            if random.random() < _CHANCE_OF_EACH:
                image = kind(image, random)
        damaged.append((image.clip(0, 1) * 255).round().astype(np.uint8))
    return damaged
