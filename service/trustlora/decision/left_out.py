"""Known classes as stand-ins for an unknown one.

A synthetic outlier is far easier to reject than a new class from the same camera. An image of a
known class is much more like one, once the head and the scorer are made to lack its class.
"""

import numpy as np

from trustlora.decision.arrays import Floats, Integers


def without_own_class(logits: Floats, labels: Integers) -> Floats:
    """`(n, classes)` logits as if each image's true class were none of the model's."""
    rows, logits = np.arange(len(labels)), np.array(logits, np.float64)
    if logits.shape[1] == 2:
        # One class alone has no softmax, so it is taken to be as sure as it was of the true one.
        ranked = np.sort(logits, axis=1)
        return np.where(labels[:, None] == np.arange(2), ranked[:, :1], ranked[:, 1:])
    logits[rows, labels] = logits.min(axis=1)
    return logits


def evenly_by_score(scores: Floats, count: int) -> Integers:
    """`count` rows whose scores have the distribution of them all."""
    return np.argsort(scores)[((np.arange(count) + 0.5) / count * len(scores)).astype(int)]
