"""A few images of each class tune a prompt. The rest calibrate, if there are enough of them."""

import math

import numpy as np

from trustlora.images.views import Examples
from trustlora.training.augment import shift_and_flip
from trustlora.training.hold_out import ample_size, hold_out
from trustlora.training.options import FitOptions
from trustlora.training.task import some_of_each_class

FEWEST_TO_CALIBRATE = 48


def take_shots(data: Examples, options: FitOptions) -> tuple[Examples, Examples]:
    """(the shots, as many of the others as calibration can use)."""
    count = 0 if options.method == "zero-shot" else options.shots
    shots = some_of_each_class(data, count, options.seed)
    rest = data.apart_from(shots)
    wanted = ample_size(len(rest), options.defaults.max_risk)
    return shots, hold_out(rest, wanted / len(rest), options.seed)[1] if len(
        rest
    ) > wanted else rest


def with_variations(examples: Examples, seed: int) -> Examples:
    """Shifted copies, each in its original's group, until there are enough for an estimate."""
    random = np.random.default_rng([seed, 10])
    rounds = math.ceil(FEWEST_TO_CALIBRATE / len(examples)) - 1
    copies = examples.take(np.tile(np.arange(len(examples)), rounds))
    indices = np.array([examples.file.append(shift_and_flip(v, random)) for v in copies], np.int64)
    return examples + Examples(examples.file, indices, copies.labels, copies.groups)
