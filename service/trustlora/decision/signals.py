"""Measures of how reliable an answer looks, from its logits and features."""

import numpy as np
from scipy.special import log_softmax, logsumexp

from trustlora.decision.arrays import Floats, Integers

SIGNAL_COUNT = 7


def msp_log_odds(logits: Floats) -> Floats:
    """log(p / (1 − p)) of the top softmax p. It ranks like p, but does not saturate at 1."""
    ranked = np.sort(logits.astype(np.float64), axis=1)
    return ranked[:, -1] - logsumexp(ranked[:, :-1], axis=1)


def unit(vectors: Floats) -> Floats:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)


def class_prototypes(features: Floats, labels: Integers, classes: int) -> Floats:
    sums = np.zeros((classes, features.shape[1]))
    np.add.at(sums, labels, unit(features))
    return unit(sums)


def signals(logits: Floats, features: Floats, prototypes: Floats) -> Floats:
    """One row per image. A stored table's weights depend on this order."""
    logits, features = logits.astype(np.float64), features.astype(np.float64)
    ranked = np.sort(logits, axis=1)
    centred = ranked - ranked.mean(axis=1, keepdims=True)
    log_p = log_softmax(logits, axis=1)
    return np.column_stack(
        [
            msp_log_odds(logits),
            ranked[:, -1] - ranked[:, -2],
            ranked[:, -1],
            unit(centred)[:, -1],
            (np.exp(log_p) * log_p).sum(axis=1),
            (unit(features) * prototypes[logits.argmax(axis=1)]).sum(axis=1),
            np.linalg.norm(features, axis=1),
        ]
    )
