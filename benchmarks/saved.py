"""Keeps slow results on disk, so that a stopped benchmark resumes."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np


def saved(
    path: Path, compute: Callable[..., Sequence[np.ndarray]], *arguments: object
) -> list[np.ndarray]:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".unfinished.npz")
        np.savez(unfinished, *compute(*arguments))
        unfinished.replace(path)
    with np.load(path) as arrays:
        return list(arrays.values())
