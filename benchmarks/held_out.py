"""The 6,000 CIFAR-10 training images that the starter kept for calibration."""

from pathlib import Path

import numpy as np

from trustlora.datasets.folders import find_classes

SHARE = 0.375


def starters_held_out(data: Path) -> list[tuple[Path, int]]:
    """Paths and class numbers, by the draw that `fit` made with seed 0."""
    random = np.random.default_rng(0)
    return [
        (paths[row], label)
        for label, paths in enumerate(find_classes(data / "cifar10/train").values())
        for row in random.permutation(len(paths))[: round(SHARE * len(paths))]
    ]
