"""Views kept in a temporary file, so that memory does not grow with the number of images."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trustlora.images.preprocess import Pixels


class ViewFile:
    def __init__(self, view_size: int, folder: Path | None = None) -> None:
        self._shape = (view_size, view_size, 3)
        self._stride = view_size * view_size * 3
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - closed by close()
        self._count = 0

    def append(self, view: Pixels) -> int:
        self._file.seek(self._count * self._stride)
        self._file.write(view.tobytes())
        self._count += 1
        return self._count - 1

    def __getitem__(self, index: int) -> Pixels:
        self._file.seek(int(index) * self._stride)
        return np.frombuffer(self._file.read(self._stride), np.uint8).reshape(self._shape)

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class Examples:
    """Some of a file's views, with their class numbers (-1 for an unknown class)."""

    file: ViewFile
    indices: NDArray[np.int64]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: NDArray[np.int64]) -> "Examples":
        return Examples(self.file, self.indices[rows], self.labels[rows])

    def __iter__(self) -> Iterator[Pixels]:
        return (self.file[index] for index in self.indices)
