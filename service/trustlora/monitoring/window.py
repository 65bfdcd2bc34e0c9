"""A moving window of distinct images."""

import math

import numpy as np

from trustlora.decision.arrays import Floats

# Without it, traffic of few distinct images would never push older ones out.
_LIFE_IN_CAPACITIES = 10


class Window:
    """The latest values of up to `capacity` distinct images, shaped (capacity, columns)."""

    def __init__(self, capacity: int, columns: int, low_under: float = -math.inf) -> None:
        self.low = 0
        """How many rows have a first column under `low_under`."""
        self._low_under = low_under
        self._images = np.zeros(capacity, np.int64)
        self._last_seen = np.zeros(capacity, np.int64)
        self._rows = np.zeros((capacity, columns))
        self._added = 0
        self.offered = 0

    def __len__(self) -> int:
        return min(self._added, len(self._images))

    @property
    def oldest(self) -> Floats:
        """The first row, of a window that is full."""
        return self._rows[self._added % len(self._images)]

    def add(self, image: int, *values: float) -> bool:
        """Adds an image's row. False for a repeat, which keeps its place and its first values."""
        self.offered += 1
        if self.offered % len(self._images) == 0:
            self._drop_unseen()
        capacity, same = len(self._images), (self._images == image).argmax()
        if same < self._added and self._images[same] == image:
            self._last_seen[same] = self.offered
            return False
        place = self._added % capacity
        if self._added >= capacity and self._rows[place, 0] < self._low_under:
            self.low -= 1
        if values[0] < self._low_under:
            self.low += 1
        self._images[place], self._last_seen[place], self._rows[place] = image, self.offered, values
        self._added += 1
        return True

    def columns(self) -> Floats:
        """A copy of the values, shaped (columns, images), oldest first."""
        return np.roll(self._rows[: len(self)], -self._added, axis=0).T

    def _drop_unseen(self) -> None:
        order = np.roll(np.arange(len(self)), -self._added)
        kept = order[
            self.offered - self._last_seen[order] < _LIFE_IN_CAPACITIES * len(self._images)
        ]
        for column in (self._images, self._last_seen, self._rows):
            column[: len(kept)] = column[kept]
        self._added = len(kept)
        self.low = int(np.count_nonzero(self._rows[: len(kept), 0] < self._low_under))
