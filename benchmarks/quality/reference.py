"""The reference task's images, from CIFAR-10 and sets of other classes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trustlora.datasets.corruptions import CORRUPTIONS, SEVERITIES, corrupt, corrupt_at_random
from trustlora.datasets.folders import find_classes, find_images, read_image
from trustlora.datasets.views import Examples, ViewFile

TRAINING = 10_000
CALIBRATION = 1500
CALIBRATION_UNKNOWN = 500
TEST = 2000
TEST_UNKNOWN = 1000
BANK = 3000


@dataclass(frozen=True)
class ReferenceTask:
    training: Examples
    outliers: Examples
    sets: dict[str, Examples]
    """What each model is run on. Choices are made on those named calibration_*."""


def load_reference(data: Path) -> ReferenceTask:
    """The same images for every seed, so that seeds differ by their training alone."""
    random = np.random.default_rng(2024)
    file = ViewFile.temporary(32)

    def stored(views: list[np.ndarray], labels: list[int]) -> Examples:
        indices = np.array([file.append(view) for view in views])
        return Examples.ungrouped(file, indices, np.array(labels))

    def read(pairs: list[tuple[Path, int]], count: int) -> Examples:
        pairs = [pairs[i] for i in random.permutation(len(pairs))[:count]]
        return stored([np.asarray(read_image(p)) for p, _ in pairs], [c for _, c in pairs])

    def known(folder: str, count: int) -> Examples:
        classes = find_classes(data / folder).values()
        return read([(path, c) for c, paths in enumerate(classes) for path in paths], count)

    def unknown(folder: str, count: int) -> Examples:
        return read([(path, -1) for path in find_images(data / "outliers32" / folder)], count)

    labelled = known("cifar10/train", TRAINING + CALIBRATION)
    training = labelled.take(np.arange(TRAINING))
    held_out = labelled.take(np.arange(TRAINING, len(labelled)))
    test = known("cifar10/test", TEST)
    sets = {
        "bank": training.take(np.arange(BANK)),
        "calibration_clean": held_out,
        "calibration_corrupted": stored(
            [corrupt_at_random(view, random) for view in held_out], held_out.labels.tolist()
        ),
        "calibration_unknown": unknown("calibration", CALIBRATION_UNKNOWN),
        "clean": test,
        "near": unknown("test/near", TEST_UNKNOWN // 2),
        "far": unknown("test/far", TEST_UNKNOWN // 2),
    }
    names = np.resize(list(CORRUPTIONS), len(test))
    for severity in SEVERITIES:
        views = [corrupt(v, name, severity, random) for v, name in zip(test, names, strict=True)]
        sets[f"severity_{severity}"] = stored(views, test.labels.tolist())
    return ReferenceTask(training, unknown("auxiliary", TRAINING), sets)
