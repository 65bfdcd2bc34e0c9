"""Kinds of damage that neither training nor calibration has."""

import numpy as np
from numpy.random import Generator
from scipy.ndimage import gaussian_filter, map_coordinates, uniform_filter1d


def motion_blur(view: np.ndarray, random: Generator) -> np.ndarray:
    return uniform_filter1d(view, 4, axis=int(random.integers(2)))


def fog(view: np.ndarray, random: Generator) -> np.ndarray:
    cloud = gaussian_filter(random.random(view.shape[:2]), 4)
    density = (0.2 + 0.5 * (cloud - cloud.min()) / np.ptp(cloud))[..., None]
    return (view * (1 - density) + 255 * density).astype(np.uint8)


def warp(view: np.ndarray, random: Generator) -> np.ndarray:
    places = np.indices(view.shape).astype(float)
    places[:2] += 12 * gaussian_filter(random.normal(size=(2, *view.shape[:2], 1)), (0, 3, 3, 0))
    return map_coordinates(view, places, order=1, mode="reflect")


def occlusion(view: np.ndarray, random: Generator) -> np.ndarray:
    side = len(view) // 2
    top, left = random.integers(0, side + 1, 2)
    covered = view.copy()
    covered[top : top + side, left : left + side] = 127
    return covered


UNSEEN = {damage.__name__: damage for damage in (motion_blur, fog, warp, occlusion)}
