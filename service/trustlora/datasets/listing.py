"""Listings of labelled images, from class folders, perhaps under splits, or from a CSV file."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from trustlora.datasets.csv_file import read_csv
from trustlora.datasets.entries import SPLIT_NAMES, Entry, Split, fold, usual_spellings
from trustlora.datasets.exported import CLASS_NAMES_FILE, list_export
from trustlora.datasets.folders import find_classes, find_images, subfolders
from trustlora.errors import InvalidInput


def list_labelled(source: Path, say: Callable[[str], None]) -> list[Entry]:
    """The entries of a folder or a CSV file, in an order that does not depend on which it is."""
    if source.is_file():
        entries = _one_spelling(read_csv(source, say), say)
        _check_groups(source, entries)
    elif (source / CLASS_NAMES_FILE).is_file():
        entries = list_export(source)
    elif source.is_dir():
        entries = _from_folder(source, say)
    else:
        raise InvalidInput(f"{source} is not a folder or a CSV file.")
    if not entries:
        raise InvalidInput(f"{source} lists no labelled images.")
    if not any(os.path.exists(entry.path) for entry in entries):
        raise InvalidInput(
            f"None of the images in {source} exists, starting with {entries[0].path}. "
            "Paths are relative to the CSV file's folder."
        )
    return sorted(entries, key=lambda entry: (entry.label, entry.path))


def list_unlabelled(folder: Path) -> list[Entry]:
    """An entry with an empty label for each image under `folder`."""
    if not (paths := find_images(folder)):
        raise InvalidInput(f"{folder} holds no images.")
    return [Entry(path, "") for path in paths]


def one_split(source: Path, entries: list[Entry], wanted: Split) -> list[Entry]:
    """The entries of the `wanted` split, or all of them if they have no splits."""
    if chosen := [entry for entry in entries if entry.split in (wanted, None)]:
        return chosen
    raise InvalidInput(f"{source} has splits, but no `{wanted}`. Name the one to use.")


def match_labels(names: Collection[str], labels: Sequence[str]) -> dict[str, int]:
    """The place in `labels` of each name that has one. Letter case matters only where it must."""
    exact = {label: index for index, label in enumerate(labels)}
    folded = {fold(label): index for index, label in enumerate(labels)}
    return {n: exact.get(n, folded[fold(n)]) for n in names if fold(n) in folded}


def _from_folder(folder: Path, say: Callable[[str], None]) -> list[Entry]:
    classes = find_classes(folder)
    splits = {name: SPLIT_NAMES[fold(name)] for name in classes if fold(name) in SPLIT_NAMES}
    # `train` alone among other names is as likely a vehicle.
    names_splits = len(splits) == len(classes) or len(set(splits.values())) > 1
    with_classes = [n for n in splits if any(map(find_images, subfolders(folder / n)))]
    if not (names_splits and with_classes):
        for name in with_classes:
            say(
                f"Reading {folder / name} as one class, since the folders beside it are not val "
                "or test. If it is a split, pass that folder itself, or rename the others."
            )
        return [Entry(path, label) for label, paths in classes.items() for path in paths]
    for name in sorted(classes.keys() - with_classes):
        say(f"Skipped {folder / name}: it is not a split with a folder for each class.")
    by_split = {name: find_classes(folder / name) for name in with_classes}
    entries = [
        Entry(path, label, split=splits[name])
        for name, own in by_split.items()
        for label, paths in own.items()
        for path in paths
    ]
    # Folders `A` and `a` side by side were made on purpose.
    case_matters = any(len(set(map(fold, own))) < len(own) for own in by_split.values())
    return entries if case_matters else _one_spelling(entries, say)


def _one_spelling(entries: list[Entry], say: Callable[[str], None]) -> list[Entry]:
    usual = usual_spellings(entry.label for entry in entries)
    for label in sorted(label for label in usual if label != usual[label]):
        say(f"Read the label {label!r} as {usual[label]!r}.")
    return [replace(entry, label=usual[entry.label]) for entry in entries]


def _check_groups(source: Path, entries: list[Entry]) -> None:
    splits: dict[str, Split | None] = {}
    for entry in entries:
        if entry.group and splits.setdefault(entry.group, entry.split) != entry.split:
            raise InvalidInput(
                f"{source} puts the group {entry.group!r} in both {splits[entry.group]} and "
                f"{entry.split}. Move it to one, or remove the split column."
            )
