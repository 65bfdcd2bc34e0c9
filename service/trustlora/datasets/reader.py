"""The dataset reader, which decodes listed files once and groups those that belong together."""

import hashlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.progress import Progress

from trustlora.datasets.duplicates import fingerprint, linked, near_copies, thumbnail
from trustlora.datasets.entries import Entry
from trustlora.datasets.folders import read_file, read_image
from trustlora.datasets.views import UNKNOWN, Examples, ViewFile
from trustlora.errors import InvalidInput, TrustLoraError
from trustlora.images.decode import EncodedImage, decode, decode_view, image_warning
from trustlora.images.plain_jpeg import file_fingerprint
from trustlora.images.preprocess import Pixels, Preprocessing
from trustlora.images.sample_range import ImageWarning, SampleRange, common_range, describe_warning
from trustlora.settings import MAX_IMAGE_PIXELS

_SIZE_SAMPLE = 200


class Reader:
    """A loader of listed images into a `ViewFile`, which must be empty at first.

    Exact copies are dropped, and near-copies share a group.
    """

    def __init__(
        self,
        preprocessing: Preprocessing,
        file: ViewFile,
        progress: Progress,
        say: Callable[[str], None],
    ) -> None:
        self._preprocessing = preprocessing
        self._file = file
        self._progress = progress
        self._say = say
        self._index_of: dict[int, int] = {}
        self._index_of_file: dict[int, int] = {}
        self._entries: list[Entry] = []
        self._thumbnails = bytearray()
        self._group_leaders: dict[str, int] = {}
        self._group_of = np.zeros(0, np.int64)
        self._links: list[tuple[int, int]] = []

    def read(
        self, parts: Mapping[str, Sequence[Entry]], labels: Mapping[str, int]
    ) -> dict[str, Examples]:
        """The examples of each named part, decoded.

        The earlier part keeps an image that two have. Labels not in `labels` are unknown.
        """
        indices = {name: self._read_part(name, entries) for name, entries in parts.items()}
        groups = self._group_of = self._groups()
        numbers = np.array([labels.get(entry.label, UNKNOWN) for entry in self._entries], np.int64)
        return {n: Examples(self._file, i, numbers[i], groups[i]) for n, i in indices.items()}

    def path(self, index: int) -> Path:
        return self._entries[index].path

    def fingerprints(self, examples: Examples) -> NDArray[np.int64]:
        """The fingerprints (M,) of every view, file and group name that `examples` are tied to."""
        values, groups = self._all_fingerprints()
        return values[np.isin(groups, examples.groups)]

    def without(self, examples: Examples, fingerprints: NDArray[np.int64]) -> Examples:
        """`examples` less each group that holds one of `fingerprints`."""
        values, groups = self._all_fingerprints()
        return examples.take(~np.isin(examples.groups, groups[np.isin(values, fingerprints)]))

    def _all_fingerprints(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        named = {
            fingerprint(np.frombuffer(spelling.encode(), np.uint8)): index
            for name, index in self._group_leaders.items()
            # Models of earlier releases know a numbered group as their CSV file spelt it.
            for spelling in ((name, f"{name}.0") if name.isdigit() else (name,))
        }
        index_of = self._index_of | self._index_of_file | named
        return np.fromiter(index_of, np.int64), self._group_of[list(index_of.values())]

    def _read_part(self, name: str, entries: Sequence[Entry]) -> NDArray[np.int64]:
        first, copies, steps = len(self._entries), 0, self._preprocessing
        doubted: dict[ImageWarning, list[Path]] = defaultdict(list)
        for entry in entries and self._progress.track(entries, description=f"Reading {name}"):
            try:
                picture = decode(content := read_file(entry.path), sample_range=steps.sample_range)
            except TrustLoraError as error:
                self._say(f"Skipped {entry.path}: {error}")
                continue
            if warning := image_warning(picture):
                doubted[warning].append(entry.path)
            copies += not self._add(entry, steps.view(picture), file_fingerprint(content))
        for warning, paths in doubted.items():
            self._say(f"While reading {name}: {describe_warning(warning, paths)}")
        if copies:
            self._say(f"Skipped {copies:,} exact copies while reading {name}.")
        return np.arange(first, len(self._entries))

    def _add(self, entry: Entry, view: Pixels, file: int) -> bool:
        index = self._index_of.setdefault(fingerprint(view), len(self._entries))
        self._index_of_file[file] = index  # A service knows a picture by its file.
        if entry.group is not None:  # A copy ties its group to the original's.
            self._links.append((self._group_leaders.setdefault(entry.group, index), index))
        if index < len(self._entries):
            original = self._entries[index]
            if entry.label and original.label and entry.label != original.label:
                self._say(f"{entry.path} is a copy of {original.path}, with another label.")
            return False
        self._file.append(view)
        self._entries.append(entry)
        self._thumbnails += thumbnail(view).tobytes()
        return True

    def _groups(self) -> NDArray[np.int64]:
        if not (count := len(self._entries)):
            return np.zeros(0, np.int64)
        side = len(thumbnail(self._file[0]))
        pairs = near_copies(np.frombuffer(self._thumbnails, np.uint8).reshape(count, side, side))
        if len(pairs):
            first, second = map(self.path, pairs[0])
            self._say(
                f"{len(np.unique(pairs)):,} images have a near-copy, such as {first} and {second}. "
                "Each stays with its own."
            )
        links = np.array(self._links, np.int64).reshape(-1, 2)
        return linked(count, np.concatenate([pairs, links]))


def examples_digest(*parts: Examples) -> str:
    """The SHA-256 of the parts' labels and pixels, in order."""
    digest = hashlib.sha256()
    for examples in parts:
        digest.update(f"{len(examples)}".encode() + examples.labels.tobytes())
        for view in examples:
            digest.update(view.tobytes())
    return digest.hexdigest()


def native_size(paths: Sequence[Path]) -> int:
    """The typical shorter edge of these images."""
    edges = []
    for path in _some(paths):
        try:
            edges.append(min(read_image(path).size))
        except TrustLoraError:
            continue  # The reader reports it.
    if not edges:
        raise InvalidInput(f"The images cannot be read, starting with {paths[0]}.")
    return statistics.median_low(edges)


def find_sample_range(paths: Sequence[Path]) -> SampleRange | None:
    """The range for those of these images that have more than 8 bits and declare none."""
    extents = []
    for path in _some(paths):
        with suppress(TrustLoraError):  # The reader reports it.
            if extent := EncodedImage(read_file(path), MAX_IMAGE_PIXELS, None).undeclared_extent():
                extents.append(extent)
    return common_range(extents)


def read_view(path: Path, steps: Preprocessing) -> Pixels:
    return decode_view(read_file(path), steps)


def _some(paths: Sequence[Path]) -> Sequence[Path]:
    return paths[:: max(len(paths) // _SIZE_SAMPLE, 1)]
