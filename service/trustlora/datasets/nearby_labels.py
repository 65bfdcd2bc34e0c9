"""The label files that lie in a data set's folder, among all its other files."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trustlora.datasets.entries import Entry, NoLabels, NotALabelFile, fold, folders_between
from trustlora.datasets.folders import is_image_name, is_stray, subfolders
from trustlora.datasets.label_files.class_numbers import NAME_FILES
from trustlora.datasets.label_files.columns import ONE_HOT_FILE
from trustlora.datasets.label_files.locator import LABEL_FOLDERS, Locator
from trustlora.datasets.label_files.reading import PARSERS, LabelFile, read_label_file
from trustlora.datasets.split_names import plain_split, split_in, splits_among
from trustlora.errors import InvalidInput

# What Hugging Face, Roboflow, CVAT and Tiny ImageNet call theirs.
_STANDARD_FILES = (
    *("metadata.csv", "metadata.jsonl", ONE_HOT_FILE),
    *("annotations.xml", "val_annotations.txt"),
)
_MOST_FILES = 30


@dataclass
class NearbyLabels:
    """The label files of one folder, and what was wrong with those that may have been."""

    files: list[LabelFile] = field(default_factory=list)
    problems: list[InvalidInput] = field(default_factory=list)
    damage: InvalidInput | None = None
    """The error of a file that is surely meant to be read, without which a split may be lost."""

    @property
    def are_standard(self) -> bool:
        return any(_is_standard(file.path) for file in self.files)

    @property
    def are_guesses(self) -> bool:
        return not self.are_standard and all(file.is_guess for file in self.files)


def find_label_files(folder: Path, classes: Collection[str], locator: Locator) -> NearbyLabels:
    found = NearbyLabels()
    for path in _candidates(folder):
        is_expected = _is_standard(path) or bool(split_in(path.stem))
        try:
            file = read_label_file(path, classes, locator)
        except NotALabelFile as error:
            if is_expected:
                found.problems.append(error)
        except InvalidInput as error:
            found.problems.append(error)
            if is_expected and not isinstance(error, NoLabels):
                found.damage = error
        else:
            # In a table of the classes, or of checksums, no value repeats.
            if is_expected or len({entry.label for entry in file.entries}) < len(file.entries):
                found.files.append(file)
    if any(not file.is_guess for file in found.files):
        # Kaggle's `test.csv` has the other columns of `train.csv`, but not its labels.
        for file in [own for own in found.files if own.is_guess and not _shares(own, found.files)]:
            found.files.remove(file)
            found.problems.append(NoLabels(f"{file.path} has no column `label`."))
    return found


def merge_entries(folder: Path, files: Sequence[LabelFile]) -> list[Entry]:
    """The files' entries, in the splits that a column, a file's name or an image's folder gives."""
    first: dict[Path, tuple[Entry, LabelFile]] = {}
    entries = []
    splits = splits_among(
        name for file in files for entry in file.entries for name in folders_between(folder, entry)
    )
    # A file for each split says more than one that lists them all.
    for file in sorted(files, key=lambda file: not split_in(file.path.stem)):
        split = split_in(file.path.stem)
        for entry in file.entries:
            earlier, other = first.setdefault(entry.path, (entry, file))
            if fold(earlier.label) != fold(entry.label):
                raise InvalidInput(
                    f"{entry.path} is {earlier.label!r} in {other.path}, but {entry.label!r} in "
                    f"{file.path}. Pass the file that is to be used."
                )
            if split or other is file:
                by_folder = filter(None, map(splits.get, folders_between(folder, entry)))
                own = entry.split or split or next(by_folder, None)
                entries.append(replace(entry, split=own))
    return entries


def _shares(file: LabelFile, files: Sequence[LabelFile]) -> bool:
    """Whether a file's labels are all among those of the files that have a label column."""
    sure = {entry.label for own in files if not own.is_guess for entry in own.entries}
    return {entry.label for entry in file.entries} <= sure


def _is_standard(path: Path) -> bool:
    return path.name.lower() in _STANDARD_FILES


def _candidates(folder: Path) -> list[Path]:
    paths = []
    for own in (folder, *(sub for sub in subfolders(folder) if fold(sub.name) in LABEL_FOLDERS)):
        names = [name for name in sorted(os.listdir(own)) if not is_stray(name)]
        images = {os.path.splitext(name)[0] for name in names if is_image_name(name)}
        for name in names:
            stem, suffix = os.path.splitext(name)
            # Kaggle's sample submission has a made-up label for each test image.
            is_other = stem in images or name.lower() in NAME_FILES or "submission" in name.lower()
            if suffix.lower() in PARSERS and not is_other and (own / name).is_file():
                paths.append(own / name)
    if len(paths) > _MOST_FILES:  # So many are most likely one for each image.
        return [path for path in paths if _is_standard(path) or plain_split(path.stem)][
            :_MOST_FILES
        ]
    return paths
