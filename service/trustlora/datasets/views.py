"""File-backed storage for views, so that memory does not grow with the number of images."""

import hashlib
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

from trustlora.errors import InvalidModel
from trustlora.images.preprocess import Pixels

UNKNOWN = -1

_Numbers = NDArray[np.int64]


class ViewFile:
    """An append-only, thread-safe array of views in a file, each (view_size, view_size, 3) uint8.

    The views start at the position that the file has when it is passed in.
    """

    def __init__(self, view_size: int, file: IO[bytes]) -> None:
        self._shape = (view_size, view_size, 3)
        self._stride = view_size * view_size * 3
        self._file = file
        self._start = file.tell()
        self._count = (file.seek(0, 2) - self._start) // self._stride
        self._seeking = threading.Lock()

    @classmethod
    def temporary(cls, view_size: int, folder: Path | None = None) -> Self:
        return cls(view_size, tempfile.TemporaryFile(dir=folder))

    def __len__(self) -> int:
        return self._count

    def append(self, view: Pixels) -> int:
        with self._seeking:
            self._file.seek(self._start + self._count * self._stride)
            self._file.write(view.tobytes())
            self._count += 1
            return self._count - 1

    def __getitem__(self, index: int) -> Pixels:
        return np.frombuffer(self._read(int(index)), np.uint8).reshape(self._shape)

    def _read(self, index: int) -> bytes:
        with self._seeking:
            self._file.seek(self._start + index * self._stride)
            return self._file.read(self._stride)

    def close(self) -> None:
        self._file.close()


class CheckedViewFile(ViewFile):
    """A `ViewFile` in a model's folder, which gives each view as it was first read, or raises.

    It keeps a hash of each view. A private copy would not do: the temporary folder may be memory.
    """

    def __init__(self, view_size: int, file: IO[bytes]) -> None:
        super().__init__(view_size, file)
        self._hashes: dict[int, bytes] = {}

    def _read(self, index: int) -> bytes:
        content = super()._read(index)
        found = hashlib.sha256(content).digest()
        if self._hashes.setdefault(index, found) != found:
            raise InvalidModel(
                f"{self._file.name} has changed since the model was loaded. Restart the service, "
                "and give each model a folder of its own."
            )
        return content


@dataclass(frozen=True)
class Examples:
    """A labelled subset of a `ViewFile`.

    `indices`, `labels` and `groups` are each (N,). A label is a class number, or `UNKNOWN`.
    """

    file: ViewFile
    indices: _Numbers
    labels: _Numbers
    groups: _Numbers
    """Group numbers. Images that share one are not independent, and must stay in one split."""

    @classmethod
    def ungrouped(cls, file: ViewFile, indices: _Numbers, labels: _Numbers) -> Self:
        return cls(file, indices, labels, groups=indices)

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: _Numbers | NDArray[np.bool_]) -> "Examples":
        return Examples(self.file, self.indices[rows], self.labels[rows], self.groups[rows])

    def batches(self, size: int) -> list["Examples"]:
        rows = np.arange(len(self))
        return [self.take(rows[start : start + size]) for start in rows[::size]]

    def __add__(self, other: "Examples") -> "Examples":
        pairs = zip(self._columns, other._columns, strict=True)
        return Examples(self.file, *map(np.concatenate, pairs))

    def apart_from(self, other: "Examples") -> "Examples":
        """The examples that share no group with `other`."""
        return self.take(~np.isin(self.groups, other.groups))

    def __iter__(self) -> Iterator[Pixels]:
        return (self.file[index] for index in self.indices)

    @property
    def _columns(self) -> tuple[_Numbers, ...]:
        return self.indices, self.labels, self.groups
