"""A job's results. They are plain arrays, so a front end reads them without torch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = tuple[NDArray[Any], ...]
"""Arrays with a row for each image, such as logits (n, classes) and features (n, width)."""


def are_finite(arrays: Iterable[NDArray[Any]]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


@dataclass(frozen=True)
class Results:
    """The outcome for `size` images: an error for each that failed, and a row for each other."""

    size: int
    arrays: Arrays
    errors: dict[int, Exception]
    """By the image's position."""

    @classmethod
    def concatenate(cls, parts: Sequence["Results"]) -> "Results":
        if len(parts) == 1:
            return parts[0]
        size, errors = 0, dict[int, Exception]()
        for part in parts:
            errors |= {size + position: error for position, error in part.errors.items()}
            size += part.size
        columns = zip(*(part.arrays for part in parts if part.arrays), strict=True)
        return cls(size, tuple(map(np.concatenate, columns)), errors)

    def complete_arrays(self) -> Arrays:
        """The arrays, for a caller that needs every row. It raises the first error instead."""
        if self.errors:
            raise self.errors[min(self.errors)]
        return self.arrays

    def part(self, start: int, size: int) -> "Results":
        if size == self.size:
            return self
        errors = {p - start: error for p, error in self.errors.items() if 0 <= p - start < size}
        first = start - sum(position < start for position in self.errors)
        rows = slice(first, first + size - len(errors))
        return Results(size, tuple(array[rows] for array in self.arrays), errors)
