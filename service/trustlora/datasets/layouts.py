"""The layout of a data set's folder: where its labels and splits come from."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from trustlora.datasets.class_names import CLASSES_FILE, stated_classes
from trustlora.datasets.entries import Entry, NoLabels, Split, fold
from trustlora.datasets.exported import CLASS_NAMES_FILE, list_export
from trustlora.datasets.folder_roles import Folder, check_are_classes, split_folders
from trustlora.datasets.folders import find_images, find_pictures
from trustlora.datasets.label_files.locator import Locator
from trustlora.datasets.label_files.values import is_unlabelled
from trustlora.datasets.nearby_labels import NearbyLabels, find_label_files, merge_entries
from trustlora.datasets.split_names import is_container, split_in, splits_among
from trustlora.errors import InvalidInput, some

CLASS_FOLDERS = "a folder for each class"

_LABEL_AND_NUMBER = re.compile(r"([^\W\d][^.]*)\.\d+\.\w+")
_NUMBERED_PART = re.compile(r"(part|batch|fold|images)[ _-]?\d+$", re.IGNORECASE)
_PACKED = (".zip", ".7z", ".rar", ".tar", ".gz", ".tgz")
_COLUMNAR = (".parquet", ".arrow")


@dataclass
class Layout:
    """The entries that were found in a folder, and how."""

    entries: list[Entry] = field(default_factory=list)
    sources: dict[Path, str] = field(default_factory=dict)
    """Each file or folder that gave labels, and in what way."""
    notes: list[str] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    """A note for each folder that is left out whole."""
    explained: set[Path] = field(default_factory=set)
    """Other images that need no further note if they are not among the entries."""
    keeps_spellings: bool = False
    """Whether labels that differ only in letter case were made so on purpose."""
    stated: Collection[str] = ()
    """The classes that were known, or that a `classes.txt` at any depth names."""

    def add(self, other: "Layout", split: Split | None = None) -> None:
        self.entries += [replace(entry, split=entry.split or split) for entry in other.entries]
        self.sources |= other.sources
        self.notes += other.notes
        self.skipped |= other.skipped
        self.explained |= other.explained
        self.keeps_spellings |= other.keeps_spellings


def read_layout(folder: Path, classes: Collection[str]) -> Layout:
    """Works out a folder's layout. Known `classes` settle what would otherwise be ambiguous."""
    reader = _LayoutReader(classes)
    return replace(reader.read(Folder(folder), None), stated=reader.classes)


class _LayoutReader:
    def __init__(self, classes: Collection[str]) -> None:
        self.classes = set(classes)
        self._folded = set(map(fold, classes))
        self._locator = Locator()
        self._nearby: dict[Path, NearbyLabels] = {}

    def read(self, folder: Folder, split: Split | None) -> Layout:
        """The layout of a folder, which lies within `split` if that is given."""
        if (folder.path / CLASS_NAMES_FILE).is_file():
            return _export(folder.path)
        stated = stated_classes(folder.path)
        self.classes |= stated
        self._folded.update(map(fold, stated))
        nearby = self._label_files(folder)
        try:
            by_folders = self._from_folders(folder, split)
        except InvalidInput as error:
            if not nearby.files:
                # What is wrong with a label file says more than that the folders have no labels.
                is_vague = isinstance(error, NoLabels) and nearby.problems
                raise (nearby.damage or nearby.problems[0] if is_vague else error) from None
            by_folders = Layout()
        labels = {entry.label for entry in by_folders.entries}
        # Beside a file that names their images, `part_1` and `part_2` are only storage.
        has_classes = len(labels) > 1 and not all(map(_NUMBERED_PART.search, labels))
        if not (has_classes or nearby.files or self._knows(by_folders)) and nearby.problems:
            raise nearby.damage or nearby.problems[0]
        layout = _choose(folder.path, by_folders, nearby) if nearby.files else by_folders
        if nearby.damage and layout is not by_folders:
            raise nearby.damage
        layout.notes += [f"Passed over a file: {problem}" for problem in nearby.problems]
        return layout

    def _label_files(self, folder: Folder) -> NearbyLabels:
        if folder.path not in self._nearby:
            self._nearby[folder.path] = find_label_files(folder.path, self.classes, self._locator)
        return self._nearby[folder.path]

    def _has_own_labels(self, folder: Folder) -> bool:
        """Whether files in the folder divide its images into classes, so that it is not one."""
        nearby = self._label_files(folder)
        labels = {entry.label for file in nearby.files for entry in file.entries}
        if len(labels) > 1 and not nearby.are_guesses:
            return True
        return bool(folder.children) and all(map(self._has_own_labels, folder.children))

    def _is_class(self, name: str) -> bool:
        return fold(name) in self._folded

    def _knows(self, layout: Layout) -> bool:
        return bool(layout.entries) and self._is_class(layout.entries[0].label)

    def _from_folders(self, folder: Folder, split: Split | None) -> Layout:
        if not (children := folder.children):
            return _from_file_names(folder)
        known = [child for child in children if self._is_class(child.name)]
        hold_known = [own for own in children if any(map(self._is_class, own.inner_names))]
        if len(known) == len(children) and not hold_known:
            return self._class_folders(folder)
        if len(children) == 1 and split and split_in(children[0].name) in (None, split):
            return self._only_child(folder, split)
        with_labels = [own for own in children if split_in(own.name) and self._has_own_labels(own)]
        if not (split and len(children) == 1) and (splits := split_folders(folder, with_labels)):
            return self._parts(folder, splits)
        if len(children) == 1:
            return self._only_child(folder, split)
        # Only the user's own statement is reason enough to leave some of the folders out.
        is_stated = bool(hold_known and not known and stated_classes(folder.path))
        if is_stated or len(hold_known) == len(children) > len(known):
            return self._parts(folder, {child: split_in(child.name) for child in hold_known})
        if not known:
            labelled = [child for child in children if self._has_own_labels(child)]
            if len(labelled) == len(children):
                return self._parts(folder, dict.fromkeys(children))
            if labelled:
                raise InvalidInput(
                    f"{labelled[0].path} has a label file, but some folders beside it do not. "
                    f"Pass that folder itself, or name the classes in {folder.path / CLASSES_FILE}."
                )
            check_are_classes(folder)
        return self._class_folders(folder)

    def _only_child(self, folder: Folder, split: Split | None) -> Layout:
        """A lone folder is a wrapper, as in most zips, unless it is all of one class."""
        (child,) = folder.children
        is_wrapper = is_container(child.name) or bool(split and split_in(child.name) == split)
        if is_wrapper or not split or len(child.inner_names) > 1 or self._has_own_labels(child):
            try:
                return self.read(child, split)
            except NoLabels:
                if is_wrapper or self._label_files(child).problems or _has_splits(child):
                    raise
        return self._class_folders(folder)

    def _parts(self, folder: Folder, splits: Mapping[Folder, Split | None]) -> Layout:
        layout, unlabelled = Layout(), []
        for child, split in sorted(splits.items(), key=lambda own: own[1] != "train"):
            try:
                part = self.read(child, split)
                if split == "test" and layout.entries:
                    self._check_is_labelled(child, part, layout)
                layout.add(part, split)
            except NoLabels as error:
                unlabelled.append((split, child, error))
        for split, child, problem in unlabelled:
            # Test images often come without labels, but then those for training do not.
            if not layout.entries or (split == "train" and self._label_files(child).problems):
                raise problem
            layout.skipped[child.path] = f"Skipped the split {child.name}: {problem}"
        for child in folder.children:
            if child not in splits and child.inner_names:
                layout.skipped[child.path] = (
                    f"Skipped {child.path}. If it is a split, name it train, val or test."
                )
        return layout

    def _check_is_labelled(self, folder: Folder, test: Layout, others: Layout) -> None:
        """Keras reads images only from class folders, so unlabelled ones are put in a dummy."""
        labels = set(map(fold, {entry.label for entry in test.entries}))
        usual = self._folded.union(map(fold, {entry.label for entry in others.entries}))
        if len(labels) == 1 and not labels & usual:
            raise NoLabels(f"{folder.path} has only {labels.pop()}, which is none of the classes.")

    def _class_folders(self, folder: Folder) -> Layout:
        layout = Layout(sources={folder.path: CLASS_FOLDERS})
        names = [child.name for child in folder.children]
        layout.keeps_spellings = len(set(map(fold, names))) < len(names)
        inner = splits_among(own.name for child in folder.children for own in child.children)
        has_splits_within = len(set(inner.values())) > 1
        for child in folder.children:
            if is_unlabelled(child.name) and not self._is_class(child.name):
                layout.skipped[child.path] = (
                    f"Skipped {child.path}, where labelling tools put images with no label. "
                    "If it is a class, rename it."
                )
                continue
            depth, masks = len(child.path.parts), child.masks
            for path in find_images(child.path):
                if any(map(path.is_relative_to, masks)):
                    continue  # The listing names them, with all else that has no label.
                is_within = has_splits_within and len(path.parts) > depth + 1
                own = inner.get(path.parts[depth]) if is_within else None
                layout.entries.append(Entry(path, child.name, split=own))
        return layout


def _has_splits(folder: Folder) -> bool:
    return bool(folder.children and split_folders(folder, ()))


def _export(folder: Path) -> Layout:
    layout = Layout(sources={folder: "an export of trustlora"}, keeps_spellings=True)
    layout.entries = list_export(folder, layout.notes.append)
    layout.explained = {path for own in folder.glob("unknown-*/") for path in find_images(own)}
    return layout


def _from_file_names(folder: Folder) -> Layout:
    """The layout of a folder with no others in it, whose files may be named as `cat.17.jpg`."""
    matches = {path: _LABEL_AND_NUMBER.fullmatch(path.name) for path in folder.images}
    entries = [Entry(path, match[1]) for path, match in matches.items() if match]
    if len(entries) == len(matches) and 1 < len({own.label for own in entries}) < len(entries):
        return Layout(entries, {folder.path: "labels at the start of the files' names"})
    names = sorted(path.name for own in ("*", "*/*") for path in folder.path.glob(own))
    if columnar := [name for name in names if name.lower().endswith(_COLUMNAR)]:
        cure = f"{some(columnar, 3)} cannot be read. Save the images as files, with a metadata.csv."
    elif not matches and (packed := [name for name in names if name.lower().endswith(_PACKED)]):
        cure = f"Unpack {some(packed, 3)} first."
    elif not matches and (unread := find_pictures(folder.path)[1]):
        cure = f"The format of {unread[0].name} is not read. Save the pictures as PNG or TIFF."
    else:
        cure = "Put each class's images in its own folder, or add a CSV file of paths and labels."
    raise NoLabels(f"{folder.path} has no {'labels' if matches else 'images'}. {cure}")


def _choose(folder: Path, by_folders: Layout, nearby: NearbyLabels) -> Layout:
    """The layout of a folder that has label files, and perhaps folders that give labels too."""
    folder_labels = {entry.path: entry.label for entry in by_folders.entries}
    has_classes = len(set(folder_labels.values())) > 1
    listed = [entry for file in nearby.files for entry in file.entries]
    pairs = {(folder_labels[own.path], own.label) for own in listed if own.path in folder_labels}
    are_renamed = len(pairs) == len({own for own, _ in pairs}) == len({own for _, own in pairs}) > 0
    files = some([file.path.name for file in nearby.files])
    if not has_classes:
        uses_files = True
    elif not pairs and all(entry.split for entry in by_folders.entries):
        uses_files = True  # The files are for some splits, and the folders for the others.
    elif nearby.are_standard:
        # Folders' names say more than the numbers that stand for them.
        uses_files = not (are_renamed and all(label.isdigit() for _, label in pairs))
    elif are_renamed or nearby.are_guesses or any(fold(a) == fold(b) for a, b in pairs):
        uses_files = False
    else:
        raise InvalidInput(
            f"In {folder}, the folders give the classes {some(sorted({*folder_labels.values()}))}, "
            f"but {files} gives {some(sorted({entry.label for entry in listed}))}. Pass the file "
            "to use its labels, or move it away to use the folders'."
        )
    if uses_files:
        return _from_files(folder, by_folders, nearby)
    if not are_renamed:
        by_folders.notes.append(
            f"{files} in {folder} has other labels than the folders. Pass it to use those."
        )
    else:
        _take_splits_and_groups(folder, by_folders, nearby)
    return by_folders


def _take_splits_and_groups(folder: Path, layout: Layout, nearby: NearbyLabels) -> None:
    """Adds to the folders' entries what label files that agree with them say beyond the labels."""
    listed = {entry.path: entry for entry in merge_entries(folder, nearby.files)}
    has_splits = len({entry.split for entry in listed.values()} - {None}) > 1
    if not (has_splits or any(entry.group for entry in listed.values())):
        return
    for number, entry in enumerate(layout.entries):
        own = listed.get(entry.path, entry)
        split = entry.split or (own.split if has_splits else None)
        layout.entries[number] = replace(entry, group=own.group, split=split)
    layout.sources |= {file.path: "splits and groups" for file in nearby.files}


def _from_files(folder: Path, by_folders: Layout, nearby: NearbyLabels) -> Layout:
    layout = Layout(merge_entries(folder, nearby.files))
    for file in nearby.files:
        layout.sources[file.path] = file.description
        layout.notes += file.notes
        layout.explained.update(file.named)

    def top(path: Path) -> tuple[str, ...]:
        return path.parts[len(folder.parts) :][:1]

    # A split that no file speaks of keeps the labels that it has itself.
    covered = {top(path) for path in layout.explained}
    rest = [entry for entry in by_folders.entries if entry.split and top(entry.path) not in covered]
    tops = {top(entry.path) for entry in rest}
    layout.entries += rest
    layout.sources |= {path: how for path, how in by_folders.sources.items() if top(path) in tops}
    layout.skipped = {
        path: note for path, note in by_folders.skipped.items() if top(path) not in covered
    }
    layout.notes += by_folders.notes if rest else []
    return layout
