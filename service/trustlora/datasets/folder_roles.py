"""What the folders within a folder are: splits, classes, or something that cannot be told."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import combinations
from pathlib import Path

from trustlora.datasets.class_names import CLASSES_FILE
from trustlora.datasets.entries import Split, fold
from trustlora.datasets.folders import MOST_DEPTH, holds_images, is_image_name, is_stray, subfolders
from trustlora.datasets.split_names import is_container, plain_split, split_in, split_name
from trustlora.errors import InvalidInput, some

_SOURCE = re.compile(
    r"(cam|camera|batch|day|line|run|session|site|station)[ _-]?\d+|\d{4}-\d\d(-\d\d)?",
    re.IGNORECASE,
)
_MASKS = re.compile(r"(.*[ _-])?masks?|segmentations?|annotations?|labels?|ground[ _-]?truths?|gt")


class Folder:
    """A folder with images at some depth. Each level is listed once, when it is first needed."""

    def __init__(self, path: Path, above: tuple[Path, ...] = ()) -> None:
        if len(above) > MOST_DEPTH:
            raise InvalidInput(f"{above[0]} is over {MOST_DEPTH} folders deep. Move its images up.")
        self.path = path
        self.name = path.name
        self._above = above

    @cached_property
    def children(self) -> list["Folder"]:
        return [own for own in self._subfolders if own not in self._own_masks]

    @property
    def masks(self) -> list[Path]:
        """The folders of masks at any depth, such as a `masks` with only `images` beside it."""
        deeper = [path for child in self.children for path in child.masks]
        return [own.path for own in self._own_masks] + deeper

    @cached_property
    def _own_masks(self) -> list["Folder"]:
        others = [own for own in self._subfolders if not is_container(own.name)]
        are_masks = all(_MASKS.fullmatch(fold(own.name)) for own in others)
        return others if are_masks and len(others) < len(self._subfolders) else []

    @cached_property
    def _subfolders(self) -> list["Folder"]:
        above = (*self._above, self.path.resolve())
        paths = [path for path in subfolders(self.path) if path.resolve() not in above]
        return [Folder(path, above) for path in paths if holds_images(path)]

    @cached_property
    def images(self) -> list[Path]:
        """Those directly in it."""
        paths = sorted(self.path.iterdir())
        return [path for path in paths if is_image_name(path.name) and not is_stray(path.name)]

    @cached_property
    def inner_names(self) -> frozenset[str]:
        """The classes that it would have as a split: its folders, seen through any wrappers."""
        names: set[str] = set()
        for child in self.children:
            is_wrapper = plain_split(child.name) or is_container(child.name)
            is_lone_parent = len(self.children) == 1 and len(child.inner_names) > 1
            if is_wrapper or is_lone_parent or child.name == self.name:
                names |= child.inner_names
            else:
                names.add(fold(child.name))
        return frozenset(names)


def split_folders(folder: Folder, with_labels: Collection[Folder]) -> Mapping[Folder, Split]:
    """The folder's children that are splits, if that is clear. `with_labels` have label files.

    A name alone is not enough, since `train` is also a vehicle and `valid` goes with `invalid`.
    """
    children = folder.children
    names = {child: name for child in children if (name := split_name(child.name))}
    words = {(name.rest, name.split) for name in names.values()}
    are_counterparts = len({rest for rest, _ in words}) < len(words)
    are_all_plain = all(plain_split(child.name) for child in children)
    nested = [child for child in names if child.inner_names or child in with_labels]
    is_alone = len(nested) == len(children) == 1
    share_classes = any(
        first.inner_names & second.inner_names and names[first].split != names[second].split
        for first, second in combinations(nested, 2)
    )
    has_labels = any(child in with_labels for child in names)
    if not (are_counterparts or are_all_plain or is_alone or share_classes or has_labels):
        return {}
    # Beside `train`, a folder `train_old` is not more of the same.
    usable = {child: name for child, name in names.items() if child in nested} or names
    plainest = {
        split: min(name.looseness for name in usable.values() if name.split == split)
        for split in {name.split for name in usable.values()}
    }
    return {
        child: name.split
        for child, name in names.items()
        if name.looseness == plainest.get(name.split, name.looseness)
    }


def check_are_classes(folder: Folder) -> None:
    """Raises if a folder's children could as well be something that holds the classes."""
    stating = f"name the classes in {folder.path / CLASSES_FILE}, one to a line"
    renaming = "Splits must be named train, val or test."
    nested = [child for child in folder.children if child.inner_names]
    for child in nested:
        has_splits = any(plain_split(own.name) and own.inner_names for own in child.children)
        if has_splits or split_in(child.name) or is_container(child.name):
            others = [own.name for own in folder.children if own is not child]
            raise InvalidInput(
                f"{child.path} may be one class beside {some(others)}, or may hold the classes "
                f"{some(sorted(child.inner_names))}. {renaming} Otherwise pass that folder "
                f"itself, or {stating}."
            )
    alike = [child for child in nested if len(child.inner_names) > 1 and not child.images]
    fullest = max((child.inner_names for child in alike), key=len, default=frozenset())
    alike = [child for child in alike if child.inner_names <= fullest]
    is_grid = len(alike) > 1 and 2 * len(alike) > len(folder.children)
    if is_grid and not (_are_sources(fullest) and not _are_sources({own.name for own in alike})):
        raise InvalidInput(
            f"In {folder.path}, the folders {some([child.name for child in alike])} each hold "
            f"{some(sorted(fullest))}, so either may be the classes. {renaming} "
            f"Otherwise pass one of them, or {stating}."
        )


def _are_sources(names: Collection[str]) -> bool:
    """Whether names are those of cameras, batches or days, which are never classes or splits."""
    return all(map(_SOURCE.fullmatch, names))
