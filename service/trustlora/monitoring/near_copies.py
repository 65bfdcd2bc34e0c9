"""Recognises live images that differ only by sensor noise, so that they are one observation."""

import math
from collections import Counter, deque

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from trustlora.images.preprocess import Pixels

THUMBNAIL_SIDE = 8

_CAPACITY = 500
# In levels of 255: the noise of a view's pixel that is allowed for, and a flicker of the exposure.
_NOISE = 6
_FLICKER = 3
_LEAST_NOISE = 0.7
# Noise is spread evenly, so no cell differs by much more than the rest. A changed part does.
_MOST_DEVIATIONS = 4.5
_LEAST_GAP = 2.5
_NEIGHBOURS = 8
_LATEST = 100
_STUCK_FROM = 80


def _noise(view_size: int) -> float:
    """What is allowed for in a thumbnail's cell. A smaller view averages less of it away."""
    return max(_NOISE * math.sqrt(2) * THUMBNAIL_SIDE / max(view_size, 16), _LEAST_NOISE)


def _are_near(
    gaps: NDArray[np.floating], offsets: NDArray[np.floating], noise: float
) -> NDArray[np.bool_]:
    """Which pairs are near-copies, from their cells' differences (n, 192) and those rows' means."""
    variances = np.einsum("ij,ij->i", gaps, gaps) / gaps.shape[1] - offsets**2
    is_near = variances <= noise**2
    if is_near.any():
        widest = np.abs(gaps[is_near] - offsets[is_near, None]).max(axis=1)
        spreads = np.abs(variances[is_near]) ** 0.5
        is_near[is_near] = widest <= np.maximum(_MOST_DEVIATIONS * spreads, _LEAST_GAP)
    return is_near


def near_pairs(thumbnails: Pixels, rows: NDArray[np.int64], view_size: int) -> NDArray[np.int64]:
    """Pairs (P, 2) of one of `rows` and a near-copy of it, among thumbnails (N, 8, 8, 3)."""
    noise, count = _noise(view_size), len(thumbnails)
    coarse = thumbnails.reshape(count, 4, 2, 4, 6).mean(axis=(2, 4)).reshape(count, 16)
    means = coarse.mean(axis=1, keepdims=True)
    # Averaging never increases a difference, so the bound leaves out no pair that would pass.
    points = np.hstack([coarse - means, means * noise / _FLICKER])
    _, nearest = KDTree(points).query(
        points[rows], k=_NEIGHBOURS + 1, distance_upper_bound=math.sqrt(17) * noise + 1e-6
    )
    cells, found = thumbnails.reshape(count, -1), []
    for others in nearest.T:
        pairs = np.column_stack([rows, others])[(others < count) & (others != rows)]
        gaps = cells[pairs[:, 0]].astype(np.float32) - cells[pairs[:, 1]]
        offsets = gaps.mean(axis=1)
        found.append(pairs[_are_near(gaps, offsets, noise) & (np.abs(offsets) <= _FLICKER)])
    return np.concatenate(found)


class RecentPictures:
    """The thumbnails of a tenant's latest distinct pictures. The least recently seen leaves first.

    Each new image is compared with a picture's first frame, never with its last, so that a scene
    which changes slowly does become a new picture.
    """

    def __init__(self) -> None:
        self._thumbnails = np.zeros((_CAPACITY, 3 * THUMBNAIL_SIDE**2), np.uint8)
        self._means = np.full(_CAPACITY, np.inf)
        self._first_seen, self._last_seen = np.zeros((2, _CAPACITY), np.int64)
        self._fingerprints = [0] * _CAPACITY
        self._seen = 0
        self._latest: deque[int] = deque()
        self._counts: Counter[int] = Counter()

    @property
    def is_stuck(self) -> bool:
        """Whether most of the latest images are one picture, as from a stuck camera."""
        return max(self._counts.values(), default=0) >= _STUCK_FROM

    def identify(self, fingerprints: list[int], thumbnails: Pixels, view_size: int) -> list[int]:
        """Each image's picture: the fingerprint of its first near-copy, or else its own.

        `thumbnails` is (n, 8, 8, 3).
        """
        noise = _noise(view_size)
        cells = thumbnails.reshape(len(thumbnails), -1)
        rows = zip(fingerprints, cells, cells.mean(axis=1).tolist(), strict=True)
        return [self._identify(*row, noise) for row in rows]

    def _identify(self, fingerprint: int, cells: Pixels, mean: float, noise: float) -> int:
        place = self._find(cells, mean, noise)
        if place is None:
            place = int(self._last_seen.argmin())
            self._thumbnails[place], self._means[place] = cells, mean
            self._fingerprints[place], self._first_seen[place] = fingerprint, self._seen
        self._seen += 1
        self._last_seen[place] = self._seen
        picture = self._fingerprints[place]
        self._latest.append(picture)
        self._counts[picture] += 1
        if len(self._latest) > _LATEST:
            self._counts[oldest := self._latest.popleft()] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]
        return picture

    def _find(self, cells: Pixels, mean: float, noise: float) -> int | None:
        offsets = self._means - mean
        (places,) = (np.abs(offsets) <= _FLICKER).nonzero()
        if not len(places):
            return None
        gaps = self._thumbnails[places] - cells.astype(np.float32)
        places = places[_are_near(gaps, offsets[places], noise)]
        # The earliest, so that a rare frame which fell outside does not share the scene's frames.
        return int(places[self._first_seen[places].argmin()]) if len(places) else None
