"""Labelled and unknown-class images for a model that already exists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trustlora.datasets.entries import Entry, Split
from trustlora.datasets.listing import list_unlabelled, match_labels, one_split, read_listing
from trustlora.datasets.reader import Reader
from trustlora.datasets.views import UNKNOWN, Examples
from trustlora.errors import InvalidInput, some
from trustlora.model.manifest import Manifest


@dataclass(frozen=True)
class ListedImages:
    """Image files that are listed but not yet read, with each class name's number.

    They are found before the model is loaded, so that a wrong path or label fails at once.
    """

    data: list[Entry]
    unknown: list[Entry]
    labels: dict[str, int]


def list_new_images(
    manifest: Manifest,
    data: Path | None,
    unknown: Path | None,
    unknown_classes: Sequence[str],
    split: Split,
    say: Callable[[str], None],
) -> ListedImages:
    if data is None:
        return ListedImages([], list_unlabelled(unknown) if unknown else [], {})
    classes = [*manifest.labels, *manifest.unknown_classes, *unknown_classes]
    listing = read_listing(data, say, classes)
    if not listing.is_plain:
        say(listing.describe())
    entries = one_split(data, listing.entries, split)
    names = sorted({entry.label for entry in entries})
    labels = match_labels(names, manifest.labels)
    if own := match_labels(unknown_classes, manifest.labels):
        raise InvalidInput(f"--unknown-class {min(own)} is one of the model's own labels.")
    if absent := set(unknown_classes) - match_labels(unknown_classes, names).keys():
        raise InvalidInput(f"--unknown-class {min(absent)} is not a class of {data}.")
    declared = match_labels(names, [*unknown_classes, *manifest.unknown_classes])
    if strangers := [name for name in names if name not in labels and name not in declared]:
        raise InvalidInput(
            f"{data} has the class {some(strangers)}, but the model's labels are "
            f"{some(manifest.labels)}. Rename it, or pass it as --unknown-class."
        )
    return ListedImages(entries, list_unlabelled(unknown) if unknown else [], labels)


def read_new_images(
    listed: ListedImages,
    reader: Reader,
    seen: NDArray[np.int64],
    use: str,
    say: Callable[[str], None],
) -> tuple[Examples, Examples]:
    """Reads the images as (known, unknown), without those in `seen`, nor their groups."""
    parts = {"images": listed.data, "unknown-class images": listed.unknown}
    data, unknown = reader.read(parts, listed.labels).values()
    if listed.unknown and not len(unknown):
        raise InvalidInput("Every --unknown image is unreadable or a copy of a labelled one.")
    both = data + unknown
    new = reader.without(both, seen)
    if skipped := len(both) - len(new):
        say(f"Skipped {skipped:,} images that the model was {use} on, or that share their group.")
    known = new.take(new.labels != UNKNOWN)
    if listed.data and not len(known):
        raise InvalidInput(
            f"No readable image of the model's classes is left that it was not {use} on."
        )
    return known, new.take(new.labels == UNKNOWN)
