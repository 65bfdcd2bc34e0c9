"""Risk-coverage curves: how many answers a threshold accepts, and how many of those are wrong."""

from dataclasses import dataclass

import numpy as np

from trustlora.decision.arrays import Flags, Floats


@dataclass(frozen=True)
class Sample:
    """Weighted answers, each with its score and whether it is wrong. Each array is `(n,)`."""

    scores: Floats
    """Minus infinity for an answer that no threshold accepts."""
    wrong: Flags
    weights: Floats

    @classmethod
    def unweighted(cls, scores: Floats, wrong: Flags) -> "Sample":
        return cls(scores, wrong, np.ones(len(scores)))

    def __len__(self) -> int:
        return len(self.scores)

    def tally(self, thresholds: Floats) -> tuple[Floats, Floats]:
        """The weight with `score >= threshold`, and the wrong part of it, for each threshold."""
        order = np.argsort(-self.scores)
        counts = np.searchsorted(-self.scores[order], -thresholds, side="right")
        accepted = np.cumsum(np.append(0, self.weights[order]))
        errors = np.cumsum(np.append(0, (self.weights * self.wrong)[order]))
        return accepted[counts], errors[counts]

    def coverage_and_risk(self, thresholds: Floats) -> tuple[Floats, Floats]:
        """The share that is accepted, and the wrong share of that, for each threshold."""
        accepted, errors = self.tally(thresholds)
        return accepted / max(self.weights.sum(), 1e-300), errors / np.maximum(accepted, 1e-300)

    def cuts(self, most: int | None = None) -> Floats:
        """Distinct scores from the strictest down, thinned evenly to at most `most`."""
        cuts = np.unique(self.scores[(self.weights > 0) & (self.scores > -np.inf)])[::-1]
        if most is None or len(cuts) <= most:
            return cuts
        return cuts[np.linspace(0, len(cuts) - 1, most).round().astype(int)]
