"""Recognises live images that differ only by sensor noise, so that they are one observation."""

import math
from array import array
from collections import deque
from typing import NamedTuple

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
_SKETCH_SIZE = 12
# It bounds the memory of comparing images that all look like the known ones.
_AT_ONCE = 32
# Far more than float32 loses in a squared distance between sketches.
_ROUNDING = 1


def _noise(view_size: int) -> float:
    """What is allowed for in a thumbnail's cell. A smaller view averages less of it away."""
    return max(_NOISE * math.sqrt(2) * THUMBNAIL_SIDE / max(view_size, 16), _LEAST_NOISE)


def _sketching() -> NDArray[np.float64]:
    """(192, 13): maps a thumbnail's cells to its sketch, and then to their mean.

    A sketch is each colour's mean in each quarter, less the mean of all. It is scaled so that the
    squared distance of two never exceeds the variance of their cells' differences.
    """
    down, across, colour = np.indices((THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)).reshape(3, -1)
    half, cells = THUMBNAIL_SIDE // 2, len(colour)
    groups = np.eye(_SKETCH_SIZE)[6 * (down // half) + 3 * (across // half) + colour]
    sketch = (groups / half**2 - 1 / cells) / math.sqrt(_SKETCH_SIZE)
    return np.column_stack([sketch, np.full(cells, 1 / cells)])


_SKETCHING = _sketching()
_HALVING = np.array([0.5] * _SKETCH_SIZE + [0])


def _are_near(
    gaps: NDArray[np.floating], offsets: NDArray[np.floating], noise: float
) -> NDArray[np.bool_]:
    """Which pairs are near-copies, from their cells' differences (n, 192) and those rows' means."""
    variances = np.einsum("ij,ij->i", gaps, gaps) / gaps.shape[1] - offsets * offsets
    is_near = variances <= noise**2
    if np.count_nonzero(is_near):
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


class _Thumbnails(NamedTuple):
    cells: Pixels
    """(n, 192)"""
    means: NDArray[np.float64]
    """(n,)"""
    sketches: NDArray[np.float32]
    """(n, 13): each sketch and half its squared length, so that one product compares them all."""


def _near_copies(
    new: _Thumbnails, known: _Thumbnails, size: int, noise: float
) -> dict[int, list[int]]:
    """For each row of `new` that has any, its near-copies among the first `size` of `known`."""
    probes = new.sketches.copy()
    probes[:, -1] = -1
    least = new.sketches[:, -1] - (noise**2 + _ROUNDING) / 2
    # Nearly every pair of different pictures is told apart by its sketches alone.
    (pairs,) = (known.sketches[:size].dot(probes.T) >= least).ravel().nonzero()
    found: dict[int, list[int]] = {}
    if not len(pairs):
        return found
    places, rows = np.divmod(pairs, len(probes))
    offsets = known.means[places] - new.means[rows]
    is_alike = np.abs(offsets) <= _FLICKER
    if known is new:
        is_alike &= places < rows
    if len(rows := rows[is_alike]):
        places = places[is_alike]
        gaps = np.subtract(known.cells[places], new.cells[rows], dtype=np.float32)
        is_near = _are_near(gaps, offsets[is_alike], noise)
        for row, place in zip(rows[is_near].tolist(), places[is_near].tolist(), strict=True):
            found.setdefault(row, []).append(place)
    return found


class RecentPictures:
    """The thumbnails of a tenant's latest distinct pictures. The least recently seen leaves first.

    Each new image is compared with a picture's first frame, never with its last, so that a scene
    which changes slowly does become a new picture.
    """

    def __init__(self) -> None:
        self._known = _Thumbnails(
            np.zeros((_CAPACITY, 3 * THUMBNAIL_SIDE**2), np.uint8),
            np.zeros(_CAPACITY),
            np.zeros((_CAPACITY, _SKETCH_SIZE + 1), np.float32),
        )
        self._size = 0
        self._first_seen = array("q", [0]) * _CAPACITY
        self._last_seen = np.zeros(_CAPACITY, np.int64)
        self._fingerprints = [0] * _CAPACITY
        self._seen = 0
        self._latest: deque[int] = deque()
        self._counts: dict[int, int] = {}

    @property
    def is_stuck(self) -> bool:
        """Whether most of the latest images are one picture, as from a stuck camera."""
        return (
            len(self._counts) <= _LATEST - _STUCK_FROM + 1
            and max(self._counts.values(), default=0) >= _STUCK_FROM
        )

    def identify(self, fingerprints: list[int], thumbnails: Pixels, view_size: int) -> list[int]:
        """Each image's picture: the fingerprint of its first near-copy, or else its own.

        `thumbnails` is (n, 8, 8, 3).
        """
        noise, pictures = _noise(view_size), []
        cells = thumbnails.reshape(len(thumbnails), -1)
        for start in range(0, len(cells), _AT_ONCE):
            rows = slice(start, start + _AT_ONCE)
            pictures += self._identify(fingerprints[rows], cells[rows], noise)
        return pictures

    def _identify(self, fingerprints: list[int], cells: Pixels, noise: float) -> list[int]:
        """Compares all the images at once, and then takes them in turn as if each came alone."""
        projected = cells.dot(_SKETCHING)
        sketches = projected.astype(np.float32)
        sketches[:, -1] = (projected * projected).dot(_HALVING)
        new, known = _Thumbnails(cells, projected[:, -1], sketches), self._known
        like_known = _near_copies(new, known, self._size, noise)
        like_new = _near_copies(new, new, len(cells), noise) if len(cells) > 1 else {}

        pictures, added, begun, first_seen = [], dict[int, int](), self._seen, self._first_seen
        for row, fingerprint in enumerate(fingerprints):
            places = [place for place in like_known.get(row, ()) if first_seen[place] < begun]
            places += [added[other] for other in like_new.get(row, ()) if other in added]
            if places:
                # The earliest, so that a rare frame which fell outside does not share the scene's.
                place = min(places, key=first_seen.__getitem__)
            else:
                place = self._size if self._size < _CAPACITY else int(self._last_seen.argmin())
                added[row], self._size = place, max(self._size, place + 1)
                known.cells[place], known.means[place] = cells[row], new.means[row]
                known.sketches[place] = new.sketches[row]
                self._fingerprints[place], first_seen[place] = fingerprint, self._seen
            pictures.append(self._count(place))
        return pictures

    def _count(self, place: int) -> int:
        self._seen += 1
        self._last_seen[place] = self._seen
        picture = self._fingerprints[place]
        self._latest.append(picture)
        self._counts[picture] = self._counts.get(picture, 0) + 1
        if len(self._latest) > _LATEST:
            self._counts[oldest := self._latest.popleft()] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]
        return picture
