"""The scores that rank answers. Higher always means more reliable."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.decision.logistic import fit_logistic, log_odds
from trustlora.decision.scores import OwnScore, ScoreName
from trustlora.decision.scores.fused import usual_range, weaker_signal
from trustlora.decision.signals import (
    MSP_COLUMN,
    SIGNAL_COUNT,
    class_shapes,
    signals,
)
from trustlora.decision.traffic import Kind, Traffic

SCORER_ARRAYS = ("means", "directions", "right", "unknown", "usual", "weaker")

# Finite, so that "accept everything" is a threshold that JSON can carry.
LOWEST_SCORE = -1e6
HIGHEST_SCORE = 1e6

_FOLDS = 10
_LEAST_SLOPE = 0.1
_FAILURES_FOR_HALF_TRUST = 300


@dataclass(frozen=True)
class Scorer:
    """Fitted for one mix, since a mix moves both logits and features."""

    means: Floats
    directions: Floats
    right: Floats
    """Weights on the signals for the log-odds that the label is right."""
    unknown: Floats
    """Weights for the log-likelihood ratio of an unknown class against a mix-up of known ones."""
    usual: Floats
    weaker: Floats
    """The weight, in the fused score, of the weaker signal by the `usual` range."""
    own_scores: tuple[OwnScore, ...] = ()

    @classmethod
    def unfitted(cls, classes: int, width: int, own_scores: tuple[OwnScore, ...]) -> "Scorer":
        """With no images to learn from, the fused score is MSP."""
        shapes = np.zeros((classes, width), np.float32), np.zeros((0, width), np.float32)
        right, unknown = np.eye(SIGNAL_COUNT + 1)[MSP_COLUMN], np.zeros(SIGNAL_COUNT + 1)
        return cls(*shapes, right, unknown, np.ones((2, 2)), np.zeros(1), own_scores)

    @cached_property
    def digest(self) -> str:
        """Stored labels are matched by this, so its definition is fixed."""
        content = b"".join(getattr(self, name).tobytes() for name in SCORER_ARRAYS)
        return hashlib.sha256(content).hexdigest()

    def __call__(self, name: ScoreName, logits: Floats, features: Floats) -> tuple[Floats, Floats]:
        """Each answer's score, and its evidence for an unknown class."""
        width = self.means.shape[1]
        measured = signals(logits, features[:, :width], self.means, self.directions)
        if name == "fused":
            scores = self.fuse(measured)
        elif name == "msp":
            scores = measured[:, MSP_COLUMN]
        else:
            scores = features[:, width + self.own_scores.index(name)].astype(np.float64)
        return scores.clip(LOWEST_SCORE, HIGHEST_SCORE), log_odds(measured, self.unknown)

    def fuse(self, measured: Floats) -> Floats:
        return log_odds(measured, self.right) + self.weaker * weaker_signal(measured, self.usual)


def fit_scorer(
    logits: Floats,
    features: Floats,
    labels: Integers,
    kinds: Integers,
    groups: Integers,
    *,
    traffic: Traffic,
    real_unknowns: bool,
    own_scores: tuple[OwnScore, ...] = (),
) -> tuple[Scorer, Floats]:
    """The scorer, and these rows' fused scores. An image and its copy share a group."""
    known = kinds != Kind.UNKNOWN
    features = features[:, : features.shape[1] - len(own_scores)]

    def shapes(rows: Flags) -> tuple[Floats, Floats]:
        return class_shapes(features[rows], labels[rows], logits.shape[1])

    # A picture is measured against shapes fitted without it, as every later image will be.
    folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
    measured = np.empty((len(logits), SIGNAL_COUNT))
    for fold in np.unique(folds):
        own = folds == fold
        measured[own] = signals(logits[own], features[own], *shapes(known & ~own))
    right = logits.argmax(axis=1) == labels
    weights = traffic.weights(kinds)
    # A fit on few failures learns only their kind, and then misses an unknown class of another.
    failures = np.count_nonzero(~right & (known | real_unknowns))
    trust = failures / (failures + _FAILURES_FOR_HALF_TRUST)
    usual = usual_range(measured[known])
    slope, intercept = fit_logistic(weaker_signal(measured, usual)[:, None], right, weights)
    weaker = np.array([(1 - trust) * max(slope, _LEAST_SLOPE)])
    fused = trust * fit_logistic(measured, right, weights)
    fused[-1] += (1 - trust) * intercept

    is_unknown = ~known[~right]
    unknown: Floats = np.zeros_like(fused)
    if 0 < is_unknown.sum() < len(is_unknown):
        # Equal weight on both causes leaves the prior to each tenant's traffic.
        balance = np.where(is_unknown, 1 / is_unknown.sum(), 1 / (~is_unknown).sum())
        unknown = fit_logistic(measured[~right], is_unknown, balance)
    scorer = Scorer(*shapes(known), fused, unknown, usual, weaker, own_scores)
    return scorer, scorer.fuse(measured)
