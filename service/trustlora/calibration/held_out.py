"""The images that calibrate a model, each with its kind and its part to play."""

import hashlib
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import chain
from typing import Self

import numpy as np

from trustlora.datasets.corruptions import corrupt_at_random
from trustlora.datasets.duplicates import near_copies, thumbnail
from trustlora.datasets.reader import examples_digest
from trustlora.datasets.synthetic import synthesise_outliers
from trustlora.datasets.views import Examples
from trustlora.decision.arrays import Integers
from trustlora.decision.table import Table
from trustlora.decision.traffic import Kind
from trustlora.errors import InvalidInput
from trustlora.images.preprocess import Pixels

FEWEST_IMAGES = 6
_SYNTHETIC_PER_KNOWN = 0.25
_FEWEST_SYNTHETIC = 8


class Role(IntEnum):
    """What a calibration image is used for: fitting the scorer, certifying, or neither."""

    FITS = 0
    CERTIFIES = 1
    SPARE = 2
    """Shares a group with an image that certifies."""


# Known images are what limits a certificate, so two in three go there.
_ONE_KNOWN_FITS_IN, _ONE_UNKNOWN_FITS_IN = 3, 2
CERTIFYING_SHARE = 1 - 1 / _ONE_KNOWN_FITS_IN
# A small set cannot teach the score much. It spares only what finds each class's mean.
_SMALL_SET, _FITTING_A_CLASS = 600, 6

EDITION = 2
"""Of the way from images to tables. Stored images keep theirs, and so their tables' thresholds."""


@dataclass(frozen=True)
class HeldOut:
    """A calibration set. Its rows are the known images, a corrupted copy of each, then unknowns.

    `kinds`, `labels`, `groups` and `roles` are `(n,)`, in that order of rows.
    """

    known: Examples
    unknown: Examples
    known_roles: Integers
    unknown_roles: Integers
    real_unknowns: bool
    unseen: bool
    seed: int
    edition: int = 1
    is_small: bool = False
    """Whether it had few enough images to be dealt, and tested, as a small set."""

    @classmethod
    def arrange(
        cls, known: Examples, unknown: Examples, seed: int, *, real: bool, unseen: bool = True
    ) -> Self:
        """Shuffles the images and deals their roles. With no unknown images it makes some."""
        if len(known) < FEWEST_IMAGES:
            raise InvalidInput(
                f"Only {len(known)} images are left to calibrate on, and it takes {FEWEST_IMAGES}. "
                "Add images that are not copies of the training ones, nor in their groups."
            )
        random = np.random.default_rng([seed, 2])
        known, unknown = (part.take(random.permutation(len(part))) for part in (known, unknown))
        is_small = len(np.unique(known.groups)) < _SMALL_SET
        known_roles, unknown_roles = _roles(known, unknown, random, is_small=is_small)
        if Role.FITS not in known_roles:
            raise InvalidInput(
                "The calibration images have too few groups. Add images of new ones."
            )
        if not len(unknown):
            count = max(round(_SYNTHETIC_PER_KNOWN * len(known)), _FEWEST_SYNTHETIC)
            unknown = synthesise_outliers(known.take(known_roles == Role.FITS), count, seed + 1)
            # Each kind of synthetic image comes in turn, and must land on both sides.
            unknown = unknown.take(random.permutation(count))
            unknown_roles, real = _in_turns(count, _ONE_UNKNOWN_FITS_IN), False
        return cls(
            known, unknown, known_roles, unknown_roles, real, unseen, seed, EDITION, is_small
        )

    def apart(self, examples: Examples) -> Examples:
        """The examples whose groups hold no copy or near-copy of any of these images."""
        if not len(examples):
            return examples
        views = chain(examples, self.known, self.unknown)
        pairs = np.sort(near_copies(np.stack(list(map(thumbnail, views)))), axis=1)
        copies = pairs[(pairs[:, 0] < len(examples)) & (pairs[:, 1] >= len(examples)), 0]
        return examples.apart_from(examples.take(copies))

    def joined(self, known: Examples, unknown: Examples, seed: int) -> Self:
        """These images and more, which must be `apart` from them, in the new ones' file.

        Each keeps its role, or one that has been looked at could come to certify.
        """
        file, random = known.file, np.random.default_rng([seed, 2])
        known, unknown = (part.take(random.permutation(len(part))) for part in (known, unknown))
        is_small = len(np.unique(self.known.groups)) + len(np.unique(known.groups)) < _SMALL_SET
        known_roles, unknown_roles = _roles(known, unknown, random, is_small=is_small)
        first_free = len(file) - min(self.groups.min(), 0)

        def copied(part: Examples) -> Examples:
            indices = np.array(list(map(file.append, part)), np.int64)
            return Examples(file, indices, part.labels, first_free + part.groups)

        is_real = self.real_unknowns or len(unknown) > 0
        if self.real_unknowns == is_real:  # Otherwise real ones take the made-up ones' place.
            unknown = copied(self.unknown) + unknown
            unknown_roles = np.append(self.unknown_roles, unknown_roles)
        known, known_roles = copied(self.known) + known, np.append(self.known_roles, known_roles)
        facts = is_real, self.unseen, self.seed, EDITION, is_small
        return type(self)(known, unknown, known_roles, unknown_roles, *facts)

    def first(self, share: float) -> Self:
        """The first `share` of the images, each with the same role and corrupted copy."""
        return self.at_most(*(math.ceil(share * len(part)) for part in (self.known, self.unknown)))

    def for_trust(self) -> Self:
        """A few images for a TRUST reference, since each costs many passes.

        They place a score to about five points in 100.
        """
        return self.at_most(64, 32)

    def at_most(self, known_count: int, unknown_count: int) -> Self:
        """The first so many images of each kind."""
        known = np.arange(min(known_count, len(self.known)))
        unknown = np.arange(min(unknown_count, len(self.unknown)))
        return replace(
            self,
            known=self.known.take(known),
            unknown=self.unknown.take(unknown),
            known_roles=self.known_roles[known],
            unknown_roles=self.unknown_roles[unknown],
        )

    def __len__(self) -> int:
        return 2 * len(self.known) + len(self.unknown)

    @property
    def kinds(self) -> Integers:
        return np.repeat(list(Kind), [len(self.known), len(self.known), len(self.unknown)])

    @property
    def labels(self) -> Integers:
        return np.concatenate([self.known.labels, self.known.labels, self.unknown.labels])

    @property
    def groups(self) -> Integers:
        return np.concatenate([self.known.groups, self.known.groups, self.unknown.groups])

    @property
    def roles(self) -> Integers:
        """Each row's `Role`. A copy has its image's, so the scorer never sees what certifies it."""
        return np.concatenate([self.known_roles, self.known_roles, self.unknown_roles])

    @property
    def certifying_counts(self) -> tuple[int, int]:
        """How many known, and how many unknown, images certify."""
        known, unknown = (r == Role.CERTIFIES for r in (self.known_roles, self.unknown_roles))
        return int(known.sum()), int(unknown.sum())

    @property
    def draw_seed(self) -> int:
        return zlib.crc32(next(iter(self.known)).tobytes())

    def are_those_of(self, table: Table) -> bool:
        """Whether a table's rows are these images, as far as their labels and roles can tell."""
        facts = (
            (table.labels, self.labels),
            (table.kinds, self.kinds),
            (table.certifies, self.roles == Role.CERTIFIES),
            (table.draw_seed, self.draw_seed),
            (table.real_unknowns, self.real_unknowns),
        )
        return all(np.array_equal(*pair) for pair in facts)

    def digest(self) -> str:
        """A hash of the images and their roles. It reads every image."""
        facts = f"{self.roles.tolist()} {self.real_unknowns} {self.unseen} {self.seed}"
        facts += f" {self.edition} {self.is_small}" * (self.edition > 1)
        content = examples_digest(self.known, self.unknown) + facts
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def views(self) -> Iterator[Pixels]:
        random = np.random.default_rng([self.seed, 3])
        yield from self.known
        yield from (corrupt_at_random(view, random) for view in self.known)
        yield from self.unknown


def _in_turns(count: int, one_fits_in: int) -> Integers:
    return np.where(np.arange(count) % one_fits_in, Role.CERTIFIES, Role.FITS)


def _roles(
    known: Examples, unknown: Examples, random: np.random.Generator, *, is_small: bool
) -> tuple[Integers, Integers]:
    """The known and the unknown images' roles.

    A group goes to one side whole, and there one image of it, at random, certifies.
    """
    both = known + unknown
    _, groups = np.unique(both.groups, return_inverse=True)
    order = np.arange(len(both))
    if np.isin(unknown.groups, known.groups).any():
        order = random.permutation(order)  # Or only known images would ever stand for a group.
    leaders = np.sort(order[np.unique(groups[order], return_index=True)[1]])
    sides = np.empty(len(leaders), np.int64)
    own = leaders[leaders < len(known)]
    own = own[np.argsort(both.labels[own], kind="stable")]  # So that the scorer sees each class.
    classes = max(len(np.unique(known.labels)), 1)
    plenty = len(own) // (_FITTING_A_CLASS * classes) if is_small else 0
    turn = int(np.clip(plenty, _ONE_KNOWN_FITS_IN, 2 * _ONE_KNOWN_FITS_IN))
    sides[groups[own]] = _in_turns(len(own), turn)
    others = groups[leaders[len(own) :]]
    sides[others] = _in_turns(len(others), turn * _ONE_UNKNOWN_FITS_IN // _ONE_KNOWN_FITS_IN)
    roles = np.where(sides[groups] == Role.FITS, Role.FITS, Role.SPARE)
    roles[leaders] = sides[groups[leaders]]
    return roles[: len(known)], roles[len(known) :]
