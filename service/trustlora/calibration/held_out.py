"""The images that calibrate a model, each with its kind and its part to play."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trustlora.decision.arrays import Flags, Integers
from trustlora.decision.traffic import Kind
from trustlora.images.corruptions import corrupt_at_random
from trustlora.images.preprocess import Pixels
from trustlora.images.views import Examples

# Known images are what limits a certificate, so two in three go there.
_KNOWN_CERTIFY = (False, True, True)
_UNKNOWN_CERTIFY = (False, True)


@dataclass(frozen=True)
class HeldOut:
    """Rows are the known images, then a corrupted copy of each, then the unknown ones."""

    known: Examples
    unknown: Examples
    real_unknowns: bool
    seed: int

    @classmethod
    def shuffled(cls, known: Examples, unknown: Examples, real_unknowns: bool, seed: int) -> Self:
        random = np.random.default_rng([seed, 2])
        known, unknown = (part.take(random.permutation(len(part))) for part in (known, unknown))
        return cls(known, unknown, real_unknowns, seed)

    def first(self, share: float) -> Self:
        """Fewer images, each with the part and the corrupted copy that it has here."""
        known, unknown = (
            part.take(np.arange(math.ceil(share * len(part))))
            for part in (self.known, self.unknown)
        )
        return replace(self, known=known, unknown=unknown)

    def __len__(self) -> int:
        return 2 * len(self.known) + len(self.unknown)

    @property
    def kinds(self) -> Integers:
        return np.repeat(list(Kind), [len(self.known), len(self.known), len(self.unknown)])

    @property
    def labels(self) -> Integers:
        return np.concatenate([self.known.labels, self.known.labels, self.unknown.labels])

    @property
    def pictures(self) -> Integers:
        return np.concatenate([self.known.indices, self.known.indices, self.unknown.indices])

    @property
    def certifies(self) -> Flags:
        """An image and its copy are on one side, so the scorer never sees what certifies it."""
        known = np.zeros(len(self.known), bool)
        for label in np.unique(self.known.labels):  # Class by class, so the scorer sees rare ones.
            members = self.known.labels == label
            known[members] = np.resize(_KNOWN_CERTIFY, members.sum())
        return np.concatenate([known, known, np.resize(_UNKNOWN_CERTIFY, len(self.unknown))])

    @property
    def draw_seed(self) -> int:
        return zlib.crc32(next(iter(self.known)).tobytes())

    def views(self) -> Iterator[Pixels]:
        random = np.random.default_rng([self.seed, 3])
        yield from self.known
        yield from (corrupt_at_random(view, random) for view in self.known)
        yield from self.unknown
