"""Duplicate detection: pictures saved twice, at another size or quality or in another format."""

import hashlib

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from trustlora.images.preprocess import Pixels

_MOST_DIFFERENCE = 1.5
"""The largest root mean square difference between near-copies, in grey levels."""
_MOST_SHARE_OF_CONTRAST = 0.12
# More look-alikes than this are a fixed camera's pictures of different things.
_MOST_COPIES = 8


def fingerprint(view: Pixels) -> int:
    """A signed 64-bit hash of a view, equal for equal pixels.

    Model folders store these, so the definition is fixed.
    """
    return int.from_bytes(hashlib.sha256(view.tobytes()).digest()[:8], "little", signed=True)


def thumbnail(view: Pixels) -> Pixels:
    """A grey miniature, (16, 16) or (8, 8), coarse enough to average out compression's noise."""
    side = 16 if len(view) >= 64 else 8
    return np.asarray(Image.fromarray(view).convert("L").resize((side, side), Image.Resampling.BOX))


def near_copies(thumbnails: Pixels) -> NDArray[np.int64]:
    """The pairs (P, 2) of row numbers in `thumbnails` (N, S, S) that show the same picture."""
    count, side, _ = thumbnails.shape
    coarse = thumbnails.reshape(count, 4, side // 4, 4, side // 4).mean(axis=(2, 4))
    points = coarse.reshape(count, 16)
    # Averaging never increases a difference, so the search misses no pair that would pass.
    _, nearest = KDTree(points).query(
        points, k=_MOST_COPIES + 1, distance_upper_bound=4 * _MOST_DIFFERENCE + 1e-6
    )
    found = []
    for row in np.flatnonzero(nearest[:, 1] < count):
        own = thumbnails[row].astype(np.float32)
        others = nearest[row][(nearest[row] < count) & (nearest[row] != row)]
        differences = np.sqrt(((thumbnails[others] - own) ** 2).mean(axis=(1, 2)))
        limit = min(_MOST_DIFFERENCE, _MOST_SHARE_OF_CONTRAST * float(own.std()))
        found += [(row, other) for other in others[differences < limit]]
    pairs = np.array(found, np.int64).reshape(-1, 2)
    clusters = linked(count, pairs)
    return pairs[np.bincount(clusters)[clusters[pairs[:, 0]]] <= _MOST_COPIES]


def linked(count: int, pairs: NDArray[np.int64]) -> NDArray[np.int64]:
    """A cluster number for each row, (count,), shared by rows that a chain of `pairs` connects."""
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)
