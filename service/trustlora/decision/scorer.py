"""Turns a network's outputs into any of the `scores`, with what was fitted for one mix."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.decision.logistic import fit_logistic, log_odds
from trustlora.decision.scores import SCORE_NAMES, ScoreName, get_score
from trustlora.decision.scores.base import ScoreInputs
from trustlora.decision.scores.fused import usual_range, weaker_signal
from trustlora.decision.signals import MSP_COLUMN, SIGNAL_COUNT, class_shapes, signals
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
    """Computes scores, and the evidence for an unknown class, from a network's outputs.

    It is fitted for one mix, since a mix moves both logits and features. Weights on the signals
    are `(SIGNAL_COUNT + 1,)`, with the intercept last.
    """

    means: Floats
    """`(classes, width)`: each class's mean unit feature."""
    directions: Floats
    """`(k, width)`: the main directions in which features vary around those means."""
    right: Floats
    """Weights on the signals for the log-odds that the label is right."""
    unknown: Floats
    """Weights for the log-likelihood ratio of an unknown class against a mix-up of known ones."""
    usual: Floats
    """`(2, 2)`: the fused score's `usual_range`."""
    weaker: Floats
    """`(1,)`: the weight, in the fused score, of the weaker signal by the `usual` range."""
    head_scores: tuple[ScoreName, ...] = ()
    """The names of the outputs that follow the logits and features."""

    @classmethod
    def unfitted(cls, classes: int, width: int, head_scores: tuple[ScoreName, ...]) -> "Scorer":
        """The scorer of a model with no images to learn from. Its fused score is MSP."""
        shapes = np.zeros((classes, width), np.float32), np.zeros((0, width), np.float32)
        right, unknown = np.eye(SIGNAL_COUNT + 1)[MSP_COLUMN], np.zeros(SIGNAL_COUNT + 1)
        return cls(*shapes, right, unknown, np.ones((2, 2)), np.zeros(1), head_scores)

    @cached_property
    def digest(self) -> str:
        """A hash of the fit. Stored labels are matched by it, so its definition is fixed."""
        content = b"".join(getattr(self, name).tobytes() for name in SCORER_ARRAYS)
        return hashlib.sha256(content).hexdigest()

    @property
    def names(self) -> list[ScoreName]:
        """The scores that it can compute."""
        return [n for n in SCORE_NAMES if n in self.head_scores or not get_score(n).needs_head]

    def __call__(self, name: ScoreName, *outputs: Floats) -> tuple[Floats, Floats]:
        """Each answer's score, and its evidence for an unknown class, both `(n,)`.

        `outputs` are the network's: logits, features, then the head's scores.
        """
        batch = self.batch(*outputs)
        return compute_score(name, batch), log_odds(batch.signals, self.unknown)

    def batch(self, *outputs: Floats) -> ScoreInputs[Floats]:
        """What a score reads, from the network's outputs."""
        logits, features, *others = (np.asarray(output, np.float64) for output in outputs)
        by_name = dict(zip(self.head_scores, others, strict=True))
        measured = signals(logits, features, self.means, self.directions)
        return ScoreInputs(logits, features, by_name, measured, self)


def compute_score(name: ScoreName, batch: ScoreInputs[Floats]) -> Floats:
    """`(n,)` values of one score, kept within the range that a threshold can have."""
    return get_score(name).compute(batch).clip(LOWEST_SCORE, HIGHEST_SCORE)


def fit_scorer(
    logits: Floats,
    features: Floats,
    labels: Integers,
    kinds: Integers,
    groups: Integers,
    *,
    traffic: Traffic,
    real_unknowns: bool,
    head_scores: tuple[ScoreName, ...] = (),
    other_means: Floats | None = None,
    minds_mix_ups: bool = True,
) -> tuple[Scorer, Floats]:
    """Fits a scorer, and returns it with these rows' out-of-fold signals, `(n, SIGNAL_COUNT)`.

    An image and its corrupted copy share a group, and so a fold. A class with no row takes its mean
    from `other_means`, `(classes, width)`.
    """
    known = kinds != Kind.UNKNOWN
    is_absent = ~np.isin(np.arange(logits.shape[1]), labels[known])

    def shapes(rows: Flags) -> tuple[Floats, Floats]:
        means, directions = class_shapes(features[rows], labels[rows], logits.shape[1])
        if other_means is not None:
            means[is_absent] = other_means[is_absent]
        return means, directions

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
    usual = usual_range(measured[known], minds_mix_ups * float(np.mean(~right[known])))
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
    return Scorer(*shapes(known), fused, unknown, usual, weaker, head_scores), measured
