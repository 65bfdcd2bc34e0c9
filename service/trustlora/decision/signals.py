"""Measures of how reliable an answer looks, from its logits and features."""

import numpy as np

from trustlora.decision.arrays import Floats, Integers

SIGNAL_COUNT = 8
MSP_COLUMN = 0
DISTANCE_COLUMN = 6
_MOST_DIRECTIONS = 32


def msp_of_sorted(ranked: Floats) -> Floats:
    """log(p / (1 − p)) of the top softmax p, for logits that are sorted along each row.

    It ranks like p, but does not saturate at 1.
    """
    return ranked[:, -1] - _log_sum(ranked[:, :-1])


def _log_sum(ranked: Floats) -> Floats:
    """Log-sum-exp of rows in rising order. SciPy's takes longer than the rest of a decision."""
    return ranked[:, -1] + np.log(np.exp(ranked - ranked[:, -1:]).sum(axis=1))


def unit(vectors: Floats) -> Floats:
    """Each row, scaled to length 1."""
    return vectors / (np.sqrt((vectors * vectors).sum(axis=1, keepdims=True)) + 1e-12)


def class_shapes(features: Floats, labels: Integers, classes: int) -> tuple[Floats, Floats]:
    """Each class's mean unit feature, and the main directions in which images vary around it.

    Together they do the work of a nearest-neighbour bank at a hundredth of its size.
    """
    points = unit(features.astype(np.float64))
    means = np.zeros((classes, points.shape[1]))
    np.add.at(means, labels, points)
    means /= np.maximum(np.bincount(labels, minlength=classes), 1)[:, None]
    offsets = points - means[labels]
    if len(offsets) < offsets.shape[1]:  # The same directions, from the smaller matrix.
        directions = unit(np.linalg.eigh(offsets @ offsets.T)[1].T @ offsets)
    else:
        directions = np.linalg.eigh(offsets.T @ offsets)[1].T
    count = min(_MOST_DIRECTIONS, min(points.shape) // 4)
    return means.astype(np.float32), directions[::-1][:count].astype(np.float32)


def signals(logits: Floats, features: Floats, means: Floats, directions: Floats) -> Floats:
    """The reliability signals, `(n, SIGNAL_COUNT)`, of `(n, classes)` logits and their features.

    `means` and `directions` are those of `class_shapes`.

    The columns are MSP, the margin, the top logit, the top logit once centred and normalised,
    negative entropy, the cosine with the predicted class's mean, the log squared distance from
    that class's subspace, and the features' length. A stored table's weights depend on this order.
    """
    logits, features = np.asarray(logits, np.float64), np.asarray(features, np.float64)
    ranked = np.sort(logits, axis=1)
    # This runs on every request, and on a few rows `mean` and `norm` cost more than plain sums.
    centred = ranked - ranked.sum(axis=1, keepdims=True) / ranked.shape[1]
    log_p = ranked - _log_sum(ranked)[:, None]
    lengths = np.sqrt((features * features).sum(axis=1))
    points, centres = features / (lengths[:, None] + 1e-12), means[logits.argmax(axis=1)]
    offsets = points - centres
    unexplained = offsets - offsets @ directions.T @ directions
    return np.column_stack(
        [
            msp_of_sorted(ranked),
            ranked[:, -1] - ranked[:, -2],
            ranked[:, -1],
            unit(centred)[:, -1],
            (np.exp(log_p) * log_p).sum(axis=1),
            (points * unit(centres)).sum(axis=1),
            np.log((unexplained**2).sum(axis=1) + 1e-12),
            lengths,
        ]
    )
