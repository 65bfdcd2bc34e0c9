"""Recognises live images that differ only by sensor noise, so that they are one observation."""

import math
from collections import Counter, deque

import numpy as np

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
_LATEST = 100
_STUCK_FROM = 80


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

        `thumbnails` is (n, 8, 8, 3). A smaller view averages less noise away in each cell.
        """
        noise = max(_NOISE * math.sqrt(2) * THUMBNAIL_SIDE / max(view_size, 16), _LEAST_NOISE)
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
        variances = np.einsum("ij,ij->i", gaps, gaps) / len(cells) - offsets[places] ** 2
        if not (is_near := variances <= noise**2).any():
            return None
        places, spreads = places[is_near], np.abs(variances[is_near]) ** 0.5
        widest = np.abs(gaps[is_near] - offsets[places, None]).max(axis=1)
        places = places[widest <= np.maximum(_MOST_DEVIATIONS * spreads, _LEAST_GAP)]
        # The earliest, so that a rare frame which fell outside does not share the scene's frames.
        return int(places[self._first_seen[places].argmin()]) if len(places) else None
