"""The latest values of distinct images, in a fixed amount of memory."""

import numpy as np

from trustlora.decision.arrays import Floats


class Window:
    def __init__(self, capacity: int, columns: int) -> None:
        self._images = np.zeros(capacity, np.int64)
        self._rows = np.zeros((capacity, columns))
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self._images))

    def __contains__(self, image: int) -> bool:
        return bool((self._images[: len(self)] == image).any())

    def add(self, image: int, *values: float) -> None:
        place = self.added % len(self._images)
        self._images[place], self._rows[place] = image, values
        self.added += 1

    def about_to_leave(self) -> Floats | None:
        """The values that the next `add` pushes out."""
        is_full = self.added >= len(self._images)
        return self._rows[self.added % len(self._images)] if is_full else None

    def columns(self) -> Floats:
        """A copy, oldest first."""
        return np.roll(self._rows[: len(self)], -self.added, axis=0).T
