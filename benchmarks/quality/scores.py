"""One model's saved outputs, and the scores that are compared on them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import expit, logsumexp
from sklearn.covariance import LedoitWolf

from trustlora.decision.scorer import compute_score, fit_scorer
from trustlora.decision.signals import msp_of_sorted, unit
from trustlora.decision.traffic import Kind, Traffic
from trustlora.evaluation.metrics import aurc

CALIBRATION = ("calibration_clean", "calibration_corrupted", "calibration_unknown")
_NEIGHBOUR = 10

Score = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From logits and features."""


class Outputs:
    def __init__(self, path: Path) -> None:
        self._arrays = dict(np.load(path))

    def of(self, *sets: str) -> tuple[np.ndarray, ...]:
        """Logits, features and labels."""
        return tuple(
            np.concatenate([self._arrays[f"{name}.{column}"] for name in sets])
            for column in ("logits", "features", "labels")
        )

    def fused(self) -> tuple[Score, np.ndarray]:
        """The product's score, and its cross-fitted values on the calibration images."""
        sizes = [len(self.of(name)[0]) for name in CALIBRATION]
        groups = np.concatenate([np.arange(sizes[0]), np.arange(sizes[1] + sizes[2])])
        scorer, out_of_fold = fit_scorer(
            *self.of(*CALIBRATION),
            np.repeat(list(Kind), sizes),
            groups,
            traffic=Traffic(0.3, 0.1),
            real_unknowns=True,
        )
        batch = replace(scorer.batch(*self.of(*CALIBRATION)[:2]), signals=out_of_fold)
        own = compute_score("fused", batch)
        return lambda logits, features: scorer("fused", logits, features)[0], own


def msp(logits: np.ndarray, _: np.ndarray) -> np.ndarray:
    return msp_of_sorted(np.sort(logits.astype(np.float64), axis=1))


def baselines(outputs: Outputs) -> dict[str, Score]:
    """Those that need reference features take them from training images."""
    _, bank, labels = outputs.of("bank")
    return {
        "MSP": msp,
        "margin": lambda logits, _: np.diff(np.sort(logits)[:, -2:])[:, 0],
        "energy": lambda logits, _: logsumexp(logits, axis=1),
        "p-norm max-logit": _p_norm(outputs),
        "kNN": lambda _, features: np.sort(unit(features) @ unit(bank).T)[:, -_NEIGHBOUR],
        "Mahalanobis": _mahalanobis(bank, labels),
        "SIRC": _sirc(bank),
    }


def _p_norm(outputs: Outputs) -> Score:
    """The top centred logit over their p-norm, with the p that is best on calibration images."""

    def with_p(p: int) -> Score:
        def score(logits: np.ndarray, _: np.ndarray) -> np.ndarray:
            centred = logits - logits.mean(axis=1, keepdims=True)
            return centred.max(axis=1) / np.linalg.norm(centred, p, axis=1)

        return score

    logits, features, labels = outputs.of(*CALIBRATION[1:])
    wrong = logits.argmax(axis=1) != labels
    return min(map(with_p, range(1, 11)), key=lambda score: aurc(score(logits, features), wrong))


def _mahalanobis(bank: np.ndarray, labels: np.ndarray) -> Score:
    means = np.stack([bank[labels == label].mean(axis=0) for label in np.unique(labels)])
    whiten = np.linalg.cholesky(LedoitWolf().fit(bank - means[labels]).precision_)

    def score(_: np.ndarray, features: np.ndarray) -> np.ndarray:
        points = features @ whiten
        return -np.min([((points - mean) ** 2).sum(axis=1) for mean in means @ whiten], axis=0)

    return score


def _sirc(bank: np.ndarray) -> Score:
    """MSP's doubt, enlarged where the features' L1 norm is three deviations under the usual."""
    norms = np.abs(bank).sum(axis=1)

    def score(logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        usualness = (np.abs(features).sum(axis=1) - norms.mean()) / norms.std() + 3
        return -expit(-msp(logits, features)) * (1 + np.exp(-usualness))

    return score
