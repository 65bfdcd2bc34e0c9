"""The scores that rank answers. Higher always means more reliable."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.decision.logistic import fit_logistic, log_odds
from trustlora.decision.signals import SIGNAL_COUNT, class_shapes, msp_log_odds, signals
from trustlora.decision.traffic import Kind, Traffic

ScoreName = Literal["fused", "msp"]

# Finite, so that "accept everything" is a threshold that JSON can carry.
LOWEST_SCORE = -1e6
HIGHEST_SCORE = 1e6

_FOLDS = 10


@dataclass(frozen=True)
class Scorer:
    """Fitted for one mix, since a mix moves both logits and features."""

    means: Floats
    directions: Floats
    right: Floats
    """Weights on the signals for the log-odds that the label is right: the fused score."""
    unknown: Floats
    """Weights for the log-likelihood ratio of an unknown class against a mix-up of known ones."""

    def __call__(self, name: ScoreName, logits: Floats, features: Floats) -> tuple[Floats, Floats]:
        """Each answer's score, and its evidence for an unknown class."""
        measured = signals(logits, features, self.means, self.directions)
        scores = log_odds(measured, self.right) if name == "fused" else msp_log_odds(logits)
        return scores.clip(LOWEST_SCORE, HIGHEST_SCORE), log_odds(measured, self.unknown)


def fit_scorer(
    logits: Floats,
    features: Floats,
    labels: Integers,
    kinds: Integers,
    pictures: Integers,
    traffic: Traffic,
) -> tuple[Scorer, Floats]:
    """The scorer, and these rows' fused scores. A picture's rows share a `pictures` number."""
    known = kinds != Kind.UNKNOWN

    def shapes(rows: Flags) -> tuple[Floats, Floats]:
        return class_shapes(features[rows], labels[rows], logits.shape[1])

    # A picture is measured against shapes fitted without it, as every later image will be.
    folds = np.unique(pictures, return_inverse=True)[1] % _FOLDS
    measured = np.empty((len(logits), SIGNAL_COUNT))
    for fold in np.unique(folds):
        own = folds == fold
        measured[own] = signals(logits[own], features[own], *shapes(known & ~own))
    right = logits.argmax(axis=1) == labels
    fused = fit_logistic(measured, right, traffic.weights(kinds))

    is_unknown = ~known[~right]
    unknown = np.zeros_like(fused)
    if 0 < is_unknown.sum() < len(is_unknown):
        # Equal weight on both causes leaves the prior to each tenant's traffic.
        balance = np.where(is_unknown, 1 / is_unknown.sum(), 1 / (~is_unknown).sum())
        unknown = fit_logistic(measured[~right], is_unknown, balance)
    return Scorer(*shapes(known), fused, unknown), log_odds(measured, fused)
