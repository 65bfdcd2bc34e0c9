"""A moving window of distinct images."""

import numpy as np

from trustlora.decision.arrays import Floats

# Without it, traffic of few distinct images would never push older ones out.
_LIFE_IN_CAPACITIES = 10


class Window:
    """The latest values of up to `capacity` distinct images, shaped (capacity, columns)."""

    def __init__(self, capacity: int, columns: int) -> None:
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
        if len(same := np.flatnonzero(self._images[: len(self)] == image)):
            self._last_seen[same] = self.offered
            return False
        place = self._added % len(self._images)
        self._images[place], self._last_seen[place], self._rows[place] = image, self.offered, values
        self._added += 1
        return True

    def count_under(self, limit: float) -> int:
        """How many rows have a first column under `limit`."""
        return int(np.count_nonzero(self._rows[: len(self), 0] < limit))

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
