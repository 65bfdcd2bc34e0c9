"""Reads the user's folders, and splits them into what trains and what calibrates."""

import hashlib
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.progress import Progress

from trustlora.errors import InvalidInput, TrustLoraError
from trustlora.images.folders import read_image
from trustlora.images.preprocess import Preprocessing
from trustlora.images.views import Examples, ViewFile

_SIZE_SAMPLE = 200


class Reader:
    """Decodes each file once. Repeats are dropped, so that none can span two splits."""

    def __init__(self, preprocessing: Preprocessing, file: ViewFile, progress: Progress) -> None:
        self._preprocessing = preprocessing
        self._file = file
        self._progress = progress
        self._seen: set[bytes] = set()
        self._digest = hashlib.sha256()
        self.duplicates = 0
        self.unreadable: list[tuple[Path, str]] = []

    @property
    def digest(self) -> str:
        """Of every view and label read so far."""
        return self._digest.hexdigest()

    def read(self, paths: Sequence[tuple[Path, int]], description: str) -> Examples:
        indices, labels = [], []
        for path, label in self._progress.track(paths, description=description):
            try:
                view = self._preprocessing.view(read_image(path))
            except TrustLoraError as error:
                self.unreadable.append((path, str(error)))
                continue
            content = hashlib.sha256(view.tobytes()).digest()
            if content in self._seen:
                self.duplicates += 1
                continue
            self._seen.add(content)
            self._digest.update(content + f"{description}{label}".encode())
            indices.append(self._file.append(view))
            labels.append(label)
        return Examples(self._file, np.array(indices, np.int64), np.array(labels, np.int64))


def native_size(paths: Sequence[Path]) -> int:
    """The typical shorter edge of these images."""
    edges = []
    for path in paths[:: max(len(paths) // _SIZE_SAMPLE, 1)]:
        try:
            edges.append(min(read_image(path).size))
        except TrustLoraError:
            continue  # The reader reports it.
    if not edges:
        raise InvalidInput(f"The images cannot be read, starting with {paths[0]}.")
    return statistics.median_low(edges)


def hold_out(examples: Examples, share: float, seed: int) -> tuple[Examples, Examples]:
    """(kept, held out), with `share` of each class held out and at least one image kept."""
    random = np.random.default_rng(seed)
    held = np.zeros(len(examples), bool)
    for label in np.unique(examples.labels):
        rows = random.permutation(np.flatnonzero(examples.labels == label))
        held[rows[: min(round(share * len(rows)), len(rows) - 1)]] = True
    return examples.take(np.flatnonzero(~held)), examples.take(np.flatnonzero(held))
