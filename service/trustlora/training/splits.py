"""Which images train, and which calibrate."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trustlora.calibration.held_out import HeldOut
from trustlora.datasets.listing import match_labels
from trustlora.datasets.reader import Reader
from trustlora.datasets.synthetic import synthesise_outliers
from trustlora.datasets.views import UNKNOWN, Examples
from trustlora.errors import InvalidInput, some
from trustlora.training.hold_out import ample_size, calibration_size, hold_out
from trustlora.training.inputs import Inputs
from trustlora.training.options import FitOptions
from trustlora.training.shots import (
    FEWEST_TO_CALIBRATE,
    no_more_than_ample,
    take_shots,
    with_augmented_copies,
)
from trustlora.training.start import Start

_OUTLIERS_HELD_OUT = 0.2
MOST_SYNTHETIC = 10_000

_PARTS = (
    *("test images", "images", "validation images", "calibration images"),
    *("outliers", "unknown-class images"),
)

Say = Callable[[str], None]


@dataclass(frozen=True)
class Splits:
    """The images of a `fit`, divided into those that train, calibrate and test."""

    training: Examples
    """The images to train on, or those that a classifier kept whole may have been trained on."""
    outliers: Examples
    synthetic_outliers: bool
    held_out: HeldOut
    test: Examples
    tainted: Examples
    """What the network has or may have trained on, and images too like those to be evidence."""


def make_splits(
    inputs: Inputs, start: Start, reader: Reader, options: FitOptions, say: Say
) -> Splits:
    is_classifier = start.reference.is_classifier
    trains = options.method != "zero-shot" and not (is_classifier and options.no_adapters)
    parts = _read(inputs, start, reader, options)
    test, data, validation, declared, outliers, unknown = (parts[name] for name in _PARTS)
    for examples, folder in ((outliers, options.outliers), (unknown, options.unknown)):
        if folder and not len(examples):
            raise InvalidInput(f"Every image in {folder} is unreadable or a copy of another input.")

    if not is_classifier:
        data = _apart(data, test, "training", "test", say)
    labelled = data + validation + declared
    unknown += labelled.take(labelled.labels == UNKNOWN)
    data, validation, declared = (e.take(e.labels != UNKNOWN) for e in (data, validation, declared))
    if options.uses_prompt:
        training, rest = take_shots(data, options)
        if not options.calibration:
            rest = _apart(rest, training, "calibration", "training", say)
            declared = no_more_than_ample(rest, options)
        known = validation + declared
    elif options.calibration:
        # A classifier's validation images chose its weights, so they are not unseen.
        training, known = (
            (data + validation, declared) if is_classifier else (data, declared + validation)
        )
    else:
        training, known = _hold_out(data, validation, options, trains)
    known = _apart(known, training + test, "calibration", "training or test", say)
    unknown = _apart(unknown, training + test + outliers, "unknown-class", "training or test", say)
    outliers = _apart(outliers, known + test, "outlier", "calibration or test", say)
    if trains:
        _check_classes(training, start, options)

    unseen = not is_classifier or options.calibration is not None
    is_scarce = len(known) < FEWEST_TO_CALIBRATE and not options.calibration
    if options.uses_prompt and trains and is_scarce:
        known, unseen = with_augmented_copies(training + known, options.seed), False
    tainted = training + outliers if unseen else training + outliers + known
    is_real = bool(len(unknown))
    if not is_real and len(outliers):
        outliers, unknown = hold_out(outliers, _OUTLIERS_HELD_OUT, options.seed)
    held_out = HeldOut.arrange(known, unknown, options.seed, real=is_real, unseen=unseen)
    if is_synthetic := not (options.no_adapters or len(outliers)):
        outliers = synthesise_outliers(training, min(len(training), MOST_SYNTHETIC), options.seed)
    return Splits(training, outliers, is_synthetic, held_out, test, tainted)


def _read(inputs: Inputs, start: Start, reader: Reader, options: FitOptions) -> dict[str, Examples]:
    own = [inputs.test, inputs.data, inputs.validation, inputs.calibration]
    parts = dict(zip(_PARTS, [*own, inputs.outliers, inputs.unknown], strict=True))
    if start.reference.is_classifier:
        if any(entry.split for entry in inputs.calibration):
            raise InvalidInput(
                f"{options.calibration} has splits. Name the one that the classifier never saw: "
                "validation images that chose its weights will not do."
            )
        # Its training is over, so a copy is dropped from the test images, which are read later.
        parts["test images"] = parts.pop("test images")
        is_both = options.calibration and options.calibration.samefile(options.data)
        if is_both and options.no_adapters:
            parts["images"] = []
    return reader.read(parts, _label_numbers(inputs, start.labels, options))


def _label_numbers(inputs: Inputs, labels: list[str], options: FitOptions) -> dict[str, int]:
    names = {*inputs.classes, *(entry.label for entry in inputs.calibration)}
    names -= set(inputs.unknown_classes)
    numbers = match_labels(names, labels)
    if strangers := sorted(names - numbers.keys()):
        raise InvalidInput(
            f"{options.calibration} has the class {strangers[0]}, which {options.data} lacks. "
            "Name it with --unknown-class if it is none of the model's."
        )
    return numbers


def _hold_out(
    data: Examples, validation: Examples, options: FitOptions, trains: bool
) -> tuple[Examples, Examples]:
    """Splits into (training, calibration), which has the validation images and enough others."""
    total, max_risk = len(data) + len(validation), options.defaults.max_risk
    if options.held_out is not None:
        wanted = options.held_out * total
    else:
        wanted = (calibration_size if trains else ample_size)(total, max_risk)
    if wanted >= total and not trains:
        return data.take(np.arange(0)), data + validation
    share = max(wanted - len(validation), 0) / max(len(data), 1)
    training, more = hold_out(data, share, options.seed)
    return training, validation + more


def _apart(examples: Examples, others: Examples, own: str, other: str, say: Say) -> Examples:
    kept = examples.apart_from(others)
    if dropped := len(examples) - len(kept):
        say(f"Skipped {dropped:,} {own} images: near-copies of {other} ones, or in their groups.")
    return kept


def _check_classes(training: Examples, start: Start, options: FitOptions) -> None:
    if not len(training):
        raise InvalidInput(f"{options.data} has no readable image to train on.")
    empty = sorted(set(range(len(start.labels))) - set(training.labels.tolist()))
    if empty and not start.reference.is_classifier:
        raise InvalidInput(
            f"The class {some([start.labels[i] for i in empty])} has no training image that is "
            "readable and its own. Add some to the training split, or remove the class from "
            "the others."
        )
