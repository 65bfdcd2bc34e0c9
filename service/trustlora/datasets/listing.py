"""Listings of labelled images, from a folder, a label file or a zip."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from trustlora.datasets.class_names import stated_classes
from trustlora.datasets.entries import Entry, Split, fold, name_key, usual_spellings
from trustlora.datasets.folders import find_images, find_pictures
from trustlora.datasets.label_files.locator import Locator
from trustlora.datasets.label_files.reading import read_label_file
from trustlora.datasets.layouts import CLASS_FOLDERS, Layout, read_layout
from trustlora.datasets.split_names import split_in
from trustlora.datasets.stray_splits import (
    check_no_split_is_a_class,
    doubtful_classes,
    unused_splits,
)
from trustlora.datasets.zipped import is_zip, unpacked
from trustlora.errors import InvalidInput, some

_OTHER_ARCHIVES = (".7z", ".rar", ".tar", ".gz", ".tgz", ".xz", ".bz2")

_Say = Callable[[str], None]


@dataclass(frozen=True)
class Listing:
    """A data set's labelled images, in an order that does not depend on its layout."""

    source: Path
    entries: list[Entry]
    layout: list[str]
    """Each file or folder that gave labels, and in what way."""

    @property
    def is_plain(self) -> bool:
        """Whether it is class folders alone, which left nothing to work out."""
        return self.layout == [CLASS_FOLDERS] and not self.entries[0].split

    def describe(self) -> str:
        """The layout, classes and splits, for the user to check."""
        classes = sorted({entry.label for entry in self.entries})
        sizes = Counter(entry.split for entry in self.entries)
        splits = [f"{split} {sizes[split]:,}" for split in get_args(Split) if sizes[split]]
        return "\n".join(
            [
                f"Found {len(self.entries):,} labelled images in {self.source}.",
                f"  Layout:  {'; '.join(self.layout[:6])}{'; and more' * (len(self.layout) > 6)}",
                f"  Classes: {some(classes, 20)}",
                f"  Splits:  {', '.join(splits) or 'none'}",
            ]
        )


def read_listing(source: Path, say: _Say, classes: Collection[str] = ()) -> Listing:
    """Lists a folder, a label file or a zip. `say` is told of all that is skipped.

    `classes` are those already known, such as a model's. They settle an ambiguous layout.
    """
    if not is_zip(source):
        return _read_listing(source, source, say, classes)
    folder = unpacked(source)

    def in_zip(text: str) -> str:
        return text.replace(str(folder), str(source))

    try:
        return _read_listing(source, folder, lambda text: say(in_zip(text)), classes)
    except InvalidInput as error:
        raise InvalidInput(f"{in_zip(str(error))} To change or pass a part, unpack it.") from None


def list_labelled(source: Path, say: _Say, classes: Collection[str] = ()) -> list[Entry]:
    return read_listing(source, say, classes).entries


def list_unlabelled(folder: Path) -> list[Entry]:
    """An entry with an empty label for each image under `folder`, or in a zip."""
    if not (paths := find_images(unpacked(folder) if is_zip(folder) else folder)):
        raise InvalidInput(f"{folder} holds no images.")
    return [Entry(path, "") for path in paths]


def one_split(source: Path, entries: list[Entry], wanted: Split) -> list[Entry]:
    """The entries of the `wanted` split, or all of them if they have no splits."""
    if chosen := [entry for entry in entries if entry.split in (wanted, None)]:
        return chosen
    raise InvalidInput(f"{source} has splits, but no `{wanted}`. Name the one to use.")


def match_labels(names: Collection[str], labels: Sequence[str]) -> dict[str, int]:
    """The place in `labels` of each name that has one.

    Letter case, and `1` or `1.0`, matter only where they must.
    """
    exact = {label: index for index, label in enumerate(labels)}
    keyed = {name_key(label): index for index, label in enumerate(labels)}
    return {n: exact.get(n, keyed[name_key(n)]) for n in names if name_key(n) in keyed}


def _read_listing(source: Path, path: Path, say: _Say, classes: Collection[str]) -> Listing:
    if path.is_dir():
        classes = {*classes, *stated_classes(path)}
        layout = read_layout(path, classes)
        layout.notes += [*layout.skipped.values(), *_unlisted(path, layout)]
    elif not path.is_file():
        raise InvalidInput(f"{source} is not a folder, a label file or a zip.")
    elif path.suffix.lower() in _OTHER_ARCHIVES:
        raise InvalidInput(f"{source} is packed, but not as a zip. Unpack it first.")
    else:
        classes = {*classes, *stated_classes(path.parent)}
        file = read_label_file(path, classes, Locator())
        layout = Layout(file.entries, {path: file.description}, file.notes)
    for note in layout.notes:
        say(note)
    if not (entries := layout.entries):
        raise InvalidInput(f"{source} lists no labelled images.")
    if not layout.keeps_spellings:
        entries = _one_spelling(entries, say)
        known = match_labels({entry.label for entry in entries}, [*classes, *layout.stated])
        check_no_split_is_a_class(source, entries, known)
        top = path if path.is_dir() else path.parent
        for note in (*doubtful_classes(entries, known), *unused_splits(top, entries)):
            say(note)
    splits = {entry.split for entry in entries}
    if path.is_dir() and splits == {split_in(source.absolute().name)} != {None}:
        # The user has picked this split, as with `val`, which holds `val_annotations.txt`.
        entries = [replace(entry, split=None) for entry in entries]
    elif None in splits and len(splits) > 1:
        entries = [entry if entry.split else replace(entry, split="train") for entry in entries]
    _check_groups(source, entries)
    ways = [
        how if place == path else f"{place.relative_to(path)}: {how}"
        for place, how in layout.sources.items()
    ]
    return Listing(source, sorted(dict.fromkeys(entries), key=lambda e: (e.label, e.path)), ways)


def _unlisted(folder: Path, layout: Layout) -> list[str]:
    """Notes on the pictures in a folder that nothing gave a label, or that cannot be read."""
    listed = layout.explained.union(
        (entry.path for entry in layout.entries), *map(find_images, layout.skipped)
    )
    kinds = ("images with no label", "pictures of a format that is not read")
    notes = []
    for kind, paths in zip(kinds, find_pictures(folder), strict=True):
        if left := [path for path in paths if path not in listed]:
            # `some` would cut a long path short of the folder's own name.
            parents = sorted({str(path.parent) for path in left})
            places = ", ".join(parents[:3]) + f" and {len(parents) - 3:,} more" * (len(parents) > 3)
            notes.append(f"Skipped {len(left):,} {kind} in {places}, such as {left[0].name}.")
    return notes


def _one_spelling(entries: list[Entry], say: _Say) -> list[Entry]:
    usual = usual_spellings(entry.label for entry in entries)
    # A full stop or a comma that was typed after a label makes no class of its own.
    by_key = {fold(label): own for label, own in usual.items()}
    usual = {label: by_key.get(fold(label).rstrip(".,;"), own) for label, own in usual.items()}
    for label in sorted(label for label in usual if label != usual[label]):
        say(f"Read the label {label!r} as {usual[label]!r}.")
    return [e if e.label == usual[e.label] else replace(e, label=usual[e.label]) for e in entries]


def _check_groups(source: Path, entries: list[Entry]) -> None:
    splits: dict[str, Split | None] = {}
    for entry in entries:
        if entry.group and splits.setdefault(entry.group, entry.split) != entry.split:
            raise InvalidInput(
                f"{source} puts the group {entry.group!r} in both {splits[entry.group]} and "
                f"{entry.split}. Move it to one, or remove the split column."
            )
