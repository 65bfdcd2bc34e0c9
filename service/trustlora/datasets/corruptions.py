"""Eight kinds of image damage at five severities, with CIFAR-10-C's strengths.

(Hendrycks and Dietterich, arXiv 1903.12261.) Training never uses any of them.
"""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from trustlora.images.preprocess import Pixels

SEVERITIES = (1, 2, 3)
"""The severities that count as corrupted traffic."""

_Levels = NDArray[np.floating]
"""An image with values from 0 to 1."""


def _gaussian_noise(image: _Levels, spread: float, random: Generator) -> _Levels:
    return random.normal(image, spread)


def _shot_noise(image: _Levels, photons: float, random: Generator) -> _Levels:
    return random.poisson(image * photons) / photons


def _impulse_noise(image: _Levels, share: float, random: Generator) -> _Levels:
    return np.where(random.random(image.shape) < share, random.integers(0, 2, image.shape), image)


def _blur(image: _Levels, radius_at_32_px: float, _: Generator) -> _Levels:
    radius = radius_at_32_px * len(image) / 32
    return gaussian_filter(image, (radius, radius, 0), mode="nearest")


def _contrast(image: _Levels, kept: float, _: Generator) -> _Levels:
    return kept * image + (1 - kept) * image.mean(axis=(0, 1))


def _brightness(image: _Levels, lift: float, _: Generator) -> _Levels:
    # Raises HSV's value and keeps hue and saturation. The offset lets black turn grey.
    value = image.max(axis=2, keepdims=True)
    return (image + 1e-6) / (value + 1e-6) * np.minimum(value + lift, 1)


def _pixelate(image: _Levels, scale: float, _: Generator) -> _Levels:
    size, coarse = len(image), max(int(len(image) * scale), 1)
    small = Image.fromarray(_to_pixels(image)).resize((coarse, coarse), Image.Resampling.BOX)
    return np.asarray(small.resize((size, size), Image.Resampling.BOX)) / 255


def _jpeg(image: _Levels, quality: float, _: Generator) -> _Levels:
    file = io.BytesIO()
    Image.fromarray(_to_pixels(image)).save(file, "JPEG", quality=int(quality))
    return np.asarray(Image.open(file)) / 255


def _to_pixels(image: _Levels) -> Pixels:
    return (image.clip(0, 1) * 255).round().astype(np.uint8)


CORRUPTIONS: dict[str, tuple[Callable[[_Levels, float, Generator], _Levels], tuple[float, ...]]] = {
    "gaussian_noise": (_gaussian_noise, (0.04, 0.06, 0.08, 0.09, 0.10)),
    "shot_noise": (_shot_noise, (500, 250, 100, 75, 50)),
    "impulse_noise": (_impulse_noise, (0.01, 0.02, 0.03, 0.05, 0.07)),
    "blur": (_blur, (0.4, 0.6, 0.7, 0.8, 1.0)),
    "contrast": (_contrast, (0.75, 0.5, 0.4, 0.3, 0.15)),
    "brightness": (_brightness, (0.05, 0.1, 0.15, 0.2, 0.3)),
    "pixelate": (_pixelate, (0.95, 0.9, 0.85, 0.75, 0.65)),
    "jpeg": (_jpeg, (80, 65, 58, 50, 40)),
}


def corrupt(view: Pixels, name: str, severity: int, random: Generator) -> Pixels:
    """A view (S, S, 3) with the corruption `name` applied, at a severity from 1 to 5."""
    damage, strengths = CORRUPTIONS[name]
    return _to_pixels(damage(view / 255, strengths[severity - 1], random))


def corrupt_at_random(view: Pixels, random: Generator) -> Pixels:
    """A view with any one corruption, at severity 1 to 3.

    This is what "corrupted" means in a traffic mixture.
    """
    name = list(CORRUPTIONS)[random.integers(len(CORRUPTIONS))]
    return corrupt(view, name, SEVERITIES[random.integers(len(SEVERITIES))], random)
