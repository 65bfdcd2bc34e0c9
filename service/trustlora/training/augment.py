"""Random changes to a training view that keep its class."""

import numpy as np

from trustlora.images.preprocess import Pixels


def shift_and_flip(view: Pixels, random: np.random.Generator) -> Pixels:
    size = len(view)
    margin = size // 8
    padded = np.pad(view, ((margin, margin), (margin, margin), (0, 0)), mode="reflect")
    top, left = random.integers(0, 2 * margin + 1, size=2)
    shifted = padded[top : top + size, left : left + size]
    return np.ascontiguousarray(shifted[:, ::-1] if random.random() < 0.5 else shifted)
