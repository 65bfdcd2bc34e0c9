"""Fits a linear head again on frozen features, from where it was, and perhaps with more classes."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from trustlora.cores import one_blas_thread
from trustlora.decision.arrays import Floats, Integers
from trustlora.decision.signals import unit

FOLDS = 4
_STRENGTHS = (0.01, 0.1, 1.0)
_FEWEST_REAL = 20
_STAND_INS = 40


@dataclass(frozen=True)
class Linear:
    """A head's `weight`, `(classes, width)`, and its `bias`, `(classes,)`."""

    weight: Floats
    bias: Floats

    def __call__(self, features: Floats) -> Floats:
        return features @ self.weight.T + self.bias

    def with_classes(self, count: int) -> "Linear":
        """With rows added that start as the mean of the others, and so never win."""
        more = count - len(self.bias)
        weight = np.pad(self.weight, ((0, more), (0, 0)), "mean")
        return Linear(weight, np.pad(self.bias, (0, more), "mean"))


@dataclass(frozen=True)
class Refit:
    """A new head, and for each fold of its images the head that was fitted without that fold."""

    head: Linear
    without: list[Linear]

    def unseen_logits(self, features: Floats, folds: Integers) -> Floats:
        """Logits like those of later images, which the head will not have been fitted on."""
        logits = np.empty((len(features), len(self.head.bias)))
        for fold, head in enumerate(self.without):
            logits[folds == fold] = head(features[folds == fold])
        return logits


@one_blas_thread()
def refit(start: Linear, features: Floats, labels: Integers, folds: Integers) -> Refit:
    """Logistic regression with classes weighted alike, and a penalty on the change from `start`.

    The penalty is chosen by cross-validation. A row whose fold is -1 is never left out.
    """
    tested, best, least = folds >= 0, (_STRENGTHS[0], [start]), np.inf
    for strength in _STRENGTHS:
        kept = (folds != fold for fold in range(FOLDS))
        heads = [_fit(start, features[rows], labels[rows], strength) for rows in kept]
        logits = Refit(start, heads).unseen_logits(features[tested], folds[tested])
        losses = -log_softmax(logits, axis=1)[np.arange(len(logits)), labels[tested]]
        if (loss := losses @ _balanced(labels[tested])) < least:
            best, least = (strength, heads), loss
    return Refit(_fit(start, features, labels, best[0]), best[1])


def stand_ins(
    start: Linear, means: Floats, features: Floats, labels: Integers, seed: int
) -> tuple[Floats, Integers]:
    """Features and labels for the classes that have few images, or none.

    Each is a class's mean unit feature plus another image's offset from its own class's mean, as in
    FeTrIL (Petit et al., arXiv 2211.13131). Without them the head would forget those classes.
    """
    points, random = unit(features), np.random.default_rng(seed)
    sums, counts = np.zeros_like(means, float), np.bincount(labels, minlength=len(means))
    np.add.at(sums, labels, points)
    offsets = points - sums[labels] / counts[labels, None]
    own = np.repeat(np.flatnonzero((counts < _FEWEST_REAL) & means.any(axis=1)), _STAND_INS)
    rows = random.integers(len(points), size=len(own))
    made = unit(means[own] + offsets[rows]) * np.linalg.norm(features[rows], axis=1, keepdims=True)
    is_right = start(made).argmax(axis=1) == own
    return made[is_right], own[is_right]


def _balanced(labels: Integers) -> Floats:
    counts = np.bincount(labels)
    return len(labels) / np.count_nonzero(counts) / counts[labels]


def _fit(start: Linear, features: Floats, labels: Integers, strength: float) -> Linear:
    if not len(labels):
        return start
    centre, scale = features.mean(axis=0), float(np.sqrt(features.var(axis=0).mean())) or 1.0
    # The constant column is long, so that the bias is all but free.
    constant = float(np.sqrt(features.shape[1]))
    inputs = np.column_stack([(features - centre) / scale, np.full(len(features), constant)])
    base, weights, rows = start(features), strength * _balanced(labels), np.arange(len(labels))

    def loss_and_gradient(flat: Floats) -> tuple[float, Floats]:
        change = flat.reshape(len(start.bias), -1)
        log_p = log_softmax(base + inputs @ change.T, axis=1)
        errors = np.exp(log_p)
        errors[rows, labels] -= 1
        gradient = (errors * weights[:, None]).T @ inputs + change
        return float(flat @ flat / 2 - weights @ log_p[rows, labels]), gradient.ravel()

    zero = np.zeros(len(start.bias) * inputs.shape[1])
    found = minimize(loss_and_gradient, zero, jac=True, method="L-BFGS-B", options={"maxiter": 100})
    change = found.x.reshape(len(start.bias), -1)
    weight = change[:, :-1] / scale
    return Linear(start.weight + weight, start.bias + constant * change[:, -1] - weight @ centre)
