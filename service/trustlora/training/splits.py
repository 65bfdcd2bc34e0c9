"""Which images train, and which calibrate."""

from dataclasses import dataclass
from pathlib import Path

from trustlora.calibration.held_out import HeldOut
from trustlora.errors import InvalidInput
from trustlora.images.folders import find_classes, find_images
from trustlora.images.views import Examples
from trustlora.training.data import Reader, hold_out
from trustlora.training.options import FitOptions

_FEWEST_HELD_OUT = 6
_OUTLIERS_HELD_OUT = 0.2

_Files = list[tuple[Path, int]]


@dataclass(frozen=True)
class Listing:
    """The files, found before any slow work so that a wrong path fails at once."""

    labels: list[str]
    data: _Files
    calibration: _Files | None
    outliers: _Files
    unknown: _Files | None


@dataclass(frozen=True)
class Splits:
    training: Examples
    outliers: Examples
    held_out: HeldOut


def list_files(options: FitOptions) -> Listing:
    classes = find_classes(options.data)
    labels = list(classes)
    if len(labels) < 2:
        raise InvalidInput(f"{options.data} has one class, {labels[0]}. It needs at least two.")
    calibration = None
    if options.calibration:
        held_out = find_classes(options.calibration)
        if strangers := held_out.keys() - classes.keys():
            raise InvalidInput(
                f"{options.calibration} has the class {min(strangers)}, which {options.data} "
                "lacks. Pass images of other classes with --unknown."
            )
        calibration = _labelled(held_out, labels)
    unknown = _unlabelled(options.unknown) if options.unknown else None
    data, outliers = _labelled(classes, labels), _unlabelled(options.outliers)
    return Listing(labels, data, calibration, outliers, unknown)


def make_splits(listing: Listing, reader: Reader, options: FitOptions) -> Splits:
    training = reader.read(listing.data, "Reading images")
    if listing.calibration:
        known = reader.read(listing.calibration, "Reading calibration images")
    else:
        training, known = hold_out(training, options.held_out, options.seed)
    outliers = reader.read(listing.outliers, "Reading outliers")
    if listing.unknown:
        unknown = reader.read(listing.unknown, "Reading unknown-class images")
    else:
        outliers, unknown = hold_out(outliers, _OUTLIERS_HELD_OUT, options.seed)

    if empty := set(range(len(listing.labels))) - set(training.labels.tolist()):
        raise InvalidInput(
            f"The class {listing.labels[min(empty)]} has no image that is readable and its own."
        )
    if len(known) < _FEWEST_HELD_OUT:
        raise InvalidInput(
            f"Only {len(known)} images are left to calibrate on, and it takes {_FEWEST_HELD_OUT}. "
            "Add images that are not copies of the training ones, or raise --held-out."
        )
    for examples, folder in ((outliers, options.outliers), (unknown, options.unknown)):
        if folder and not len(examples):
            raise InvalidInput(f"Every image in {folder} is unreadable or a copy of another input.")
    held_out = HeldOut.shuffled(known, unknown, listing.unknown is not None, options.seed)
    return Splits(training, outliers, held_out)


def _labelled(classes: dict[str, list[Path]], labels: list[str]) -> _Files:
    return [(path, labels.index(label)) for label, paths in classes.items() for path in paths]


def _unlabelled(folder: Path) -> _Files:
    if not (paths := find_images(folder)):
        raise InvalidInput(f"{folder} holds no images.")
    return [(path, -1) for path in paths]
