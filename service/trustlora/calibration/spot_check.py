"""Spot checks of stored tables and TRUST references that have no seal, on a few images run again.

A release that read weights and images from the model's folder while it served may have made them
from another model's. Each check raises ValueError, with the reason, for one that is wrong.
"""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.tables import Outputs, run_in_batches
from trustlora.decision.arrays import Floats, Integers
from trustlora.decision.scorer import compute_score
from trustlora.decision.table import Table
from trustlora.decision.traffic import Kind
from trustlora.decision.trust import TrustReference, spread_out
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix

_TABLE_ROWS, _REFERENCE_ROWS, _BATCH_SIZE = 32, 6, 8
# Mean errors, in a score's standard deviations. A table may have been made in another precision: on
# the starter, bfloat16 is off by under 0.01. A head's scores may be off by as much as the engine's
# numerical check allows. TRUST always runs in float32.
_TABLE_TOLERANCE, _HEAD_TOLERANCE, _REFERENCE_TOLERANCE = 0.05, 0.15, 0.01
_LARGEST_TO_MEAN = 5
_MOST_CHANGED_ANSWERS = 0.15
_LEAST_SPREAD = 1e-4


class Run(Protocol):
    """Runs views under a mix, for the network's outputs or for TRUST."""

    def __call__(self, mix: Mix, views: list[Pixels], *, trust: bool = False) -> Outputs: ...


class SpotCheck:
    """Compares what is stored with what the verified weights give on the verified images.

    `find_mix` gives the mix that coefficients stand for now, or None if an adapter is gone.
    """

    def __init__(self, run: Run, find_mix: Callable[[Mapping[str, float]], Mix | None]) -> None:
        self._run = run
        self._find_mix = find_mix

    def mix_of(self, table: Table) -> Mix | None:
        """The mix of a table, unless its adapters' names have come to mean others."""
        mix = self._find_mix(table.coefficients)
        return mix if mix and mix.id == table.mix else None

    def check_table(self, table: Table, mix: Mix, held_out: HeldOut) -> None:
        if not held_out.are_those_of(table):
            raise ValueError("it was made from other images")
        if not all(s.shape == table.kinds.shape and np.isfinite(s).all() for s in _columns(table)):
            raise ValueError("its scores are damaged")

        # A corrupted copy can be made only after all those before it, so those rows are left out.
        originals = np.flatnonzero(table.kinds != Kind.CORRUPTED)
        # The rows that fitted the scorer hold out-of-fold scores, which it does not give again.
        skipped = table.fits.copy()
        if table.has_left_out and not table.real_unknowns:
            skipped |= table.kinds == Kind.UNKNOWN  # Known images stand in these rows.
        chosen = _evenly(np.flatnonzero(~skipped[originals]), _TABLE_ROWS)
        rows = originals[chosen]
        views = (held_out.known + held_out.unknown).take(chosen.astype(np.int64))
        outputs = run_in_batches(lambda some: self._run(mix, some), views, _BATCH_SIZE)
        batch = table.scorer.batch(*outputs)
        # A near tie may fall the other way, and a score may jump with it.
        same = batch.logits.argmax(axis=1) == table.predicted[rows]
        if np.mean(~same) > _MOST_CHANGED_ANSWERS:
            raise ValueError("its images get other answers when they are run again")
        for name, stored in table.scores.items():
            tolerance = _HEAD_TOLERANCE if name in table.scorer.head_scores else _TABLE_TOLERANCE
            _compare(compute_score(name, batch)[same], stored, rows[same], tolerance)

    def check_reference(self, reference: TrustReference, mix: Mix, held_out: HeldOut) -> None:
        few = held_out.for_trust()
        if not np.array_equal(reference.kinds, few.kinds) or len(reference.scores) != len(few):
            raise ValueError("it was made from other images")
        rows, views = _evenly(np.arange(len(few)), _REFERENCE_ROWS), list(few.views())
        scores, _ = self._run(mix, [views[row] for row in rows], trust=True)
        _compare(spread_out(scores), spread_out(reference.scores), rows, _REFERENCE_TOLERANCE)


def _columns(table: Table) -> list[Floats | Integers]:
    return [table.predicted, *table.scores.values()]


def _evenly(rows: Integers, count: int) -> Integers:
    """Up to `count` rows, with the first and the last: the files may have changed at any point."""
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).round().astype(int)]


def _compare(again: Floats, stored: Floats, rows: Integers, tolerance: float) -> None:
    errors = np.abs(again - stored[rows]) / max(float(stored.std()), _LEAST_SPREAD)
    if not (errors.mean() <= tolerance and errors.max() <= _LARGEST_TO_MEAN * tolerance):
        raise ValueError("its images score otherwise when they are run again")
