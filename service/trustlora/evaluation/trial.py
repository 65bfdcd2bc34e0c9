"""The images of an evaluation, and a policy's answers to them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trustlora.calibration.tables import Outputs
from trustlora.datasets.corruptions import CORRUPTIONS, SEVERITIES, corrupt
from trustlora.datasets.views import Examples
from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.decision.decider import Decider
from trustlora.decision.traffic import Kind
from trustlora.images.preprocess import Pixels


@dataclass(frozen=True)
class Trial:
    """The test set: the known images, their corrupted copies, then the unknown ones.

    Each array is `(n,)`. A copy is corrupted only when it is viewed.
    """

    rows: Examples
    kinds: Integers
    corruptions: Integers
    """The place in `CORRUPTIONS`, for corrupted rows."""
    severities: Integers
    """0 for a row that is not corrupted."""
    seed: int

    @classmethod
    def arrange(cls, known: Examples, unknown: Examples, copies: int, seed: int) -> "Trial":
        """Builds a test set with `copies` corrupted copies of each known image.

        Copies take the corruptions and severities in turn, so 24 give each image all of them.
        """
        known = known.take(np.random.default_rng([seed, 5]).permutation(len(known)))
        # 8 and 3 share no factor, so counting through both at once meets every pair.
        turns = np.arange(len(known) * copies)
        sizes = len(known), len(turns), len(unknown)

        def padded(values: Integers) -> Integers:
            return np.pad(values, (len(known), len(unknown)))

        return cls(
            known + known.take(turns // max(copies, 1)) + unknown,
            np.repeat(list(Kind), sizes),
            padded(turns % len(CORRUPTIONS)),
            padded(np.array(SEVERITIES)[turns % len(SEVERITIES)]),
            seed,
        )

    def __len__(self) -> int:
        return len(self.rows)

    def view(self, row: int) -> Pixels:
        view = self.rows.file[self.rows.indices[row]]
        if not self.severities[row]:
            return view
        random = np.random.default_rng([self.seed, 6, row])
        return corrupt(view, self.corruption(row), int(self.severities[row]), random)

    def corruption(self, row: int) -> str:
        return list(CORRUPTIONS)[self.corruptions[row]]

    def views(self) -> Iterator[Pixels]:
        return map(self.view, range(len(self)))


@dataclass(frozen=True)
class Answers:
    """A policy's decision on each row of a `Trial`. Each array is `(n,)`."""

    trial: Trial
    predicted: Integers
    scores: Floats
    confidence: Floats
    accepted: Flags

    @classmethod
    def of(cls, trial: Trial, decider: Decider, outputs: Outputs) -> "Answers":
        decided = decider.decide(*outputs)
        return cls(trial, decided.labels, decided.scores, decided.confidences, decided.accepted)

    @cached_property
    def wrong(self) -> Flags:
        return self.predicted != self.trial.rows.labels
