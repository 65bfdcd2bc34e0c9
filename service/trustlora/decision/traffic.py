"""The mixture of clean, corrupted and unknown-class images that a promise is made for."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from scipy.stats import binom

from trustlora.decision.arrays import Floats, Integers


class Kind(IntEnum):
    CLEAN = 0
    CORRUPTED = 1
    UNKNOWN = 2


@dataclass(frozen=True)
class Traffic:
    corrupted: float
    unknown: float

    @property
    def shares(self) -> Floats:
        """By `Kind`."""
        clean = max(round(1 - self.corrupted - self.unknown, 12), 0)
        return np.array([clean, self.corrupted, self.unknown])

    def weights(self, kinds: Integers) -> Floats:
        """Row weights under which the kinds that are present have this traffic's shares."""
        counts = np.bincount(kinds, minlength=len(Kind))
        weights = (self.shares / np.maximum(counts, 1))[kinds]
        if not weights.any():
            weights = np.ones(len(kinds))
        return weights / max(weights.sum(), 1e-300)

    def sample_size(self, known: int, unknown: int) -> int:
        """The largest sample that pools of these sizes can almost surely supply."""
        sizes = np.arange(known + unknown + 1)
        too_many_unknown = binom.sf(unknown, sizes, self.unknown)
        too_many_known = binom.sf(known, sizes, 1 - self.unknown)
        return int(sizes[too_many_unknown + too_many_known < 1e-3].max())

    def draw(self, clean: Integers, corrupted: Integers, unknown: Integers, seed: int) -> Integers:
        """Rows that form an independent sample of this traffic.

        `clean[i]` and `corrupted[i]` are one picture, so at most one of them is taken.
        """
        # NumPy freezes only this generator's stream, and an upgrade must not draw anew.
        random = np.random.RandomState(seed)
        known_order, unknown = random.permutation(len(clean)), random.permutation(unknown)
        size = self.sample_size(len(clean), len(unknown))
        counts = random.multinomial(size, self.shares / self.shares.sum())
        first, second = np.cumsum(counts[: Kind.UNKNOWN])
        return np.concatenate(
            [
                clean[known_order[:first]],
                corrupted[known_order[first:second]],
                unknown[: counts[Kind.UNKNOWN]],
            ]
        )
