"""Checks of a finished listing for a split that was taken for a class, or for training images."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from trustlora.datasets.class_names import CLASSES_FILE
from trustlora.datasets.entries import Entry, Split, fold, folders_between
from trustlora.datasets.split_names import is_container, is_surely_a_split, split_in
from trustlora.errors import InvalidInput, some


def check_no_split_is_a_class(
    source: Path, entries: Sequence[Entry], known: Collection[str]
) -> None:
    labels = sorted({entry.label for entry in entries})
    splits = set(map(split_in, labels))
    cure = (
        "List the images in a CSV file with the columns path, label and split, or name the "
        f"classes in {CLASSES_FILE}."
    )
    if None not in splits and len(splits) > 1 and not known:
        raise InvalidInput(
            f"The labels in {source} are {some(labels)}, which look like splits. {cure}"
        )
    if sure := [label for label in labels if is_surely_a_split(label) and label not in known]:
        raise InvalidInput(
            f"The labels in {source} are {some(labels)}, but {sure[0]} looks like a split. {cure}"
        )


def doubtful_classes(entries: Sequence[Entry], known: Collection[str]) -> Iterator[str]:
    """A note on each class whose folder is named like a split, or like `images`."""
    labels = {entry.label for entry in entries}
    doubtful = {own for own in labels if (split_in(own) or is_container(own)) and own not in known}
    found: dict[str, dict[Split | None, Path]] = defaultdict(dict)
    for entry in entries:
        if entry.label in doubtful:
            folders = (own for own in entry.path.parents if own.name == entry.label)
            if folder := next(folders, None):
                found[entry.label].setdefault(entry.split, folder)
    for _, by_split in sorted(found.items()):
        if len(by_split) == 1:  # One that comes again in another split is surely a class.
            yield (
                f"Reading {min(by_split.values())} as a class. If it is one, name it in "
                f"{CLASSES_FILE} beside it. If not, move it away, or give it class folders."
            )


def unused_splits(top: Path, entries: Sequence[Entry]) -> Iterator[str]:
    """A note on images in a folder such as `test` that got no split, and so may train."""
    sizes = Counter(
        name
        for entry in entries
        if entry.split is None
        for name in set(folders_between(top, entry))
        if split_in(name) in ("val", "test") and fold(name) != fold(entry.label)
    )
    # A folder that holds them all sets none apart.
    if names := sorted(name for name, size in sizes.items() if size < len(entries)):
        yield (
            f"The images in folders named {some(names)} are read like the others, and not as a "
            "split. To keep them apart, list the images in a CSV file with the columns path, label "
            "and split."
        )
