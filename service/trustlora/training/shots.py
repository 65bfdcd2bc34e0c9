"""A few images of each class tune a prompt. The rest calibrate, if there are enough of them."""

import math

import numpy as np

from trustlora.datasets.views import Examples
from trustlora.training.augment import shift_and_flip
from trustlora.training.hold_out import ample_size, hold_out
from trustlora.training.options import FitOptions

FEWEST_TO_CALIBRATE = 48


def take_shots(data: Examples, options: FitOptions) -> tuple[Examples, Examples]:
    """Splits the data into (the few shots of each class, the others).

    Shots come from half of a class's groups, if those have enough.
    """
    random, is_shot = np.random.default_rng(options.seed), np.zeros(len(data), bool)
    for label in () if options.method == "zero-shot" else np.unique(data.labels):
        rows = random.permutation(np.flatnonzero(data.labels == label))
        groups = random.permutation(np.unique(data.groups[rows]))
        is_spared = np.isin(data.groups[rows], groups[: len(groups) // 2])
        is_shot[rows[np.argsort(is_spared, kind="stable")][: options.shots]] = True
    return data.take(is_shot), data.take(~is_shot)


def no_more_than_ample(examples: Examples, options: FitOptions) -> Examples:
    wanted = ample_size(len(examples), options.defaults.max_risk)
    if len(examples) <= wanted:
        return examples
    return hold_out(examples, wanted / len(examples), options.seed)[1]


def with_augmented_copies(examples: Examples, seed: int) -> Examples:
    """The examples and shifted copies of them, until there are enough for an estimate.

    Each copy is in its original's group.
    """
    random = np.random.default_rng([seed, 10])
    rounds = math.ceil(FEWEST_TO_CALIBRATE / len(examples)) - 1
    copies = examples.take(np.tile(np.arange(len(examples)), rounds))
    indices = np.array([examples.file.append(shift_and_flip(v, random)) for v in copies], np.int64)
    return examples + Examples(examples.file, indices, copies.labels, copies.groups)
