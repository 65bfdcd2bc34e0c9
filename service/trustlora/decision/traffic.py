"""The mixture of clean, corrupted and unknown-class images that a promise is made for."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import scipy

from trustlora.decision.arrays import Floats, Integers


class Kind(IntEnum):
    """What an image is: of a known class and clean or corrupted, or of an unknown class."""

    CLEAN = 0
    CORRUPTED = 1
    UNKNOWN = 2


@dataclass(frozen=True)
class Traffic:
    """The expected shares of corrupted and unknown-class images, and optionally of each class."""

    corrupted: float
    unknown: float
    classes: tuple[tuple[int, float], ...] = ()
    """(class, its share of the known images). Other classes divide the rest as in calibration."""

    @property
    def shares(self) -> Floats:
        """`(3,)`: the share of each `Kind`."""
        clean = max(round(1 - self.corrupted - self.unknown, 12), 0)
        return np.array([clean, self.corrupted, self.unknown])

    @property
    def pool_shares(self) -> Floats:
        """Shares of the known images: each named class's, then all the others' together."""
        named = [share for _, share in self.classes]
        return np.array([*named, max(round(1 - sum(named), 9), 0)])

    def pools(self, labels: Integers) -> Integers:
        """Each row's place in `pool_shares`."""
        pools = np.full(len(labels), len(self.classes))
        for pool, (label, _) in enumerate(self.classes):
            pools[labels == label] = pool
        return pools

    def weights(self, kinds: Integers, labels: Integers | None = None) -> Floats:
        """Row weights under which the kinds and classes that are present have their shares."""
        weights = np.zeros(len(kinds))
        for kind, share in zip(Kind, self.shares, strict=True):
            rows = kinds == kind
            own = np.ones(np.count_nonzero(rows))
            if labels is not None and kind != Kind.UNKNOWN:
                pools = self.pools(labels[rows])
                own = self.pool_shares[pools] / np.bincount(pools)[pools]
            weights[rows] = share * own / max(own.sum(), 1e-300)
        if not weights.any():
            weights = np.ones(len(kinds))
        return weights / max(weights.sum(), 1e-300)

    def sample_size(self, known: Sequence[int], unknown: int) -> int:
        """The largest sample that pools of these sizes can almost surely supply."""
        sizes = np.arange(sum(known) + unknown + 1)
        runs_out = scipy.stats.binom.sf(unknown, sizes, self.unknown)
        for count, share in zip(known, self.pool_shares, strict=True):
            runs_out += scipy.stats.binom.sf(count, sizes, min((1 - self.unknown) * share, 1))
        return int(sizes[runs_out < 1e-3].max())

    def is_short_of_unknowns(self, known: int, unknown: int) -> bool:
        """Whether more unknown-class images would enlarge the sample more than more known ones."""
        plain = Traffic(self.corrupted, self.unknown)
        return plain.sample_size([known], 2 * unknown + 1) > plain.sample_size([2 * known], unknown)

    def draw(
        self, clean: Integers, corrupted: Integers, unknown: Integers, labels: Integers, seed: int
    ) -> Integers:
        """Rows that form an independent sample of this traffic.

        `clean[i]` and `corrupted[i]` are one picture, of the class `labels[i]`, so at most one of
        them is taken.
        """
        # NumPy freezes only this generator's stream, and an upgrade must not draw anew.
        random = np.random.RandomState(seed)
        order, unknown = random.permutation(len(clean)), random.permutation(unknown)
        pools, shares = self.pools(labels[order]), self.pool_shares / self.pool_shares.sum()
        size = self.sample_size(np.bincount(pools, minlength=len(shares)).tolist(), len(unknown))
        counts = random.multinomial(size, self.shares / self.shares.sum())
        firsts, seconds = (random.multinomial(count, shares) for count in counts[: Kind.UNKNOWN])
        rows = []
        for pool, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
            members = order[pools == pool]
            rows += [clean[members[:first]], corrupted[members[first : first + second]]]
        return np.concatenate([*rows, unknown[: counts[Kind.UNKNOWN]]])
