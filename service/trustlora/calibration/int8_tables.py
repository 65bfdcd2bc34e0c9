"""A table's twin in int8: the same images and scorer, with the answers that int8 gives."""

from collections.abc import Callable, Iterable
from itertools import compress

import numpy as np

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.tables import Outputs
from trustlora.decision.arrays import Flags
from trustlora.decision.scorer import compute_score
from trustlora.decision.table import Table
from trustlora.decision.traffic import Kind
from trustlora.errors import InvalidModel
from trustlora.images.preprocess import Pixels


def make_int8_table(
    table: Table, held_out: HeldOut, run: Callable[[Iterable[Pixels]], Outputs]
) -> Table:
    """The twin of a table that was made from `held_out`, or from the first of its images.

    `run` gives the outputs of views in int8.
    """
    known, _, unknown = np.bincount(table.kinds, minlength=len(Kind))
    images = held_out.at_most(known, unknown)
    if not images.are_those_of(table):
        raise InvalidModel("Its table was made from other images than the model keeps.")
    return with_outputs(table, run(compress(images.views(), rows_to_run(table))))


def rows_to_run(table: Table) -> Flags:
    """The rows that are run again, among which are all that can certify.

    The others keep their values, and only guide a test or feed an estimate. Those that fitted the
    scorer hold out-of-fold scores, which it does not give again, and stand-ins have no image.
    """
    return ~(table.fits | (table.has_left_out & (table.kinds == Kind.UNKNOWN)))


def with_outputs(table: Table, outputs: Outputs) -> Table:
    """The twin, from int8's outputs for `rows_to_run`."""
    rows, batch = rows_to_run(table), table.scorer.batch(*outputs)
    predicted, scores = table.predicted.copy(), {n: s.copy() for n, s in table.scores.items()}
    predicted[rows] = batch.logits.argmax(axis=1)
    for name, column in scores.items():
        column[rows] = compute_score(name, batch)
    return table.as_int8(predicted, scores)
