"""The files that `fit` is given, found before any slow work so that a wrong path fails at once."""

from collections.abc import Callable
from dataclasses import dataclass

from trustlora.datasets.class_names import is_class_list, read_class_names
from trustlora.datasets.entries import Entry, NotALabelFile
from trustlora.datasets.listing import (
    Listing,
    list_unlabelled,
    match_labels,
    one_split,
    read_listing,
)
from trustlora.errors import InvalidInput, some
from trustlora.training.options import FitOptions


@dataclass(frozen=True)
class Inputs:
    """The image files of a `fit`, listed by their use but not yet read."""

    classes: list[str]
    """DATA's own, without those held out as unknown."""
    unknown_classes: list[str]
    data: list[Entry]
    """What may train."""
    validation: list[Entry]
    test: list[Entry]
    calibration: list[Entry]
    outliers: list[Entry]
    unknown: list[Entry]


def list_inputs(options: FitOptions, say: Callable[[str], None]) -> Inputs:
    if options.has_names_alone:
        return Inputs(read_class_names(options.data, say), [], [], [], [], [], [], [])
    try:
        listing = read_listing(options.data, say, options.unknown_class)
    except NotALabelFile as error:
        if not is_class_list(options.data):
            raise
        raise InvalidInput(f"{error} For class names alone, pass --method zero-shot.") from None
    _show(listing, options, say)
    entries = listing.entries
    names = sorted({entry.label for entry in entries})
    calibration = []
    if source := options.calibration:
        listing = read_listing(source, say, [*names, *options.unknown_class])
        _show(listing, options, say)
        calibration = one_split(source, listing.entries, "val")

    everywhere = sorted({*names, *(entry.label for entry in calibration)})
    matched = match_labels(options.unknown_class, everywhere)
    if strangers := [name for name in options.unknown_class if name not in matched]:
        raise InvalidInput(
            f"--unknown-class {strangers[0]} is not a class of {options.data}, which has "
            f"{some(names)}."
        )
    held = sorted({everywhere[index] for index in matched.values()})
    classes = [name for name in names if name not in held]
    unknown_classes = sorted(match_labels(set(everywhere) - set(classes), held))

    # --calibration may name DATA's own `val` or `test`.
    declared = {entry.path.absolute() for entry in calibration}
    entries = [
        e for e in entries if e.split in ("train", None) or e.path.absolute() not in declared
    ]

    def split(*wanted: str | None) -> list[Entry]:
        return [entry for entry in entries if entry.split in wanted]

    if not classes:
        raise InvalidInput(f"--unknown-class leaves no class of {options.data}.")
    return Inputs(
        classes,
        unknown_classes,
        split("train", None),
        split("val"),
        split("test"),
        calibration,
        list_unlabelled(options.outliers) if options.outliers else [],
        list_unlabelled(options.unknown) if options.unknown else [],
    )


def _show(listing: Listing, options: FitOptions, say: Callable[[str], None]) -> None:
    if options.dry_run or not listing.is_plain:
        say(listing.describe())
