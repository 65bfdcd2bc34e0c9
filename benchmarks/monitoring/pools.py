"""The starter's outputs on test images, from which streams of traffic are drawn."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator

from benchmarks.monitoring.damage import UNSEEN
from benchmarks.saved import saved
from trustlora.calibration.tables import run_in_batches
from trustlora.datasets.corruptions import CORRUPTIONS, corrupt, corrupt_at_random
from trustlora.datasets.folders import find_classes, find_images, read_image
from trustlora.engine.reference import ReferenceRunner
from trustlora.lora.mix import Mix, coefficients
from trustlora.model.folder import load_model
from trustlora.model.network import pick_device
from trustlora.settings import starter_folder

DEFAULT = {"clean": 0.6, "corrupted": 0.3, "unknown": 0.1}
SIZES = {"clean": 3000, "corrupted": 2000, "unknown": 1500, "severity 5": 1200}
SIZES |= dict.fromkeys(UNSEEN, 500)
OTHER_ALPHA_IMAGES = 900


def _severity_5(view: np.ndarray, random: Generator) -> np.ndarray:
    return corrupt(view, random.choice(list(CORRUPTIONS)), 5, random)


_DAMAGE = {"corrupted": corrupt_at_random, "severity 5": _severity_5, **UNSEEN}


@dataclass(frozen=True)
class Pool:
    logits: np.ndarray
    features: np.ndarray
    labels: np.ndarray


class Pools:
    def __init__(self, data: Path, work: Path) -> None:
        self.model = load_model(starter_folder(), pick_device("auto"))
        self._backend = ReferenceRunner(self.model.network)
        self._work = work / "monitoring"
        classes = find_classes(data / "cifar10/test").values()
        known = [(path, label) for label, paths in enumerate(classes) for path in paths]
        unknown = [(path, -1) for path in find_images(data / "outliers32/test")]
        random = np.random.default_rng(2024)
        self._known, self._unknown = (
            [files[row] for row in random.permutation(len(files))] for files in (known, unknown)
        )

    def images(self, name: str, count: int) -> Iterator[tuple[np.ndarray, int]]:
        """Damaged pictures come from the other end of the list than clean ones."""
        files = {"clean": self._known, "unknown": self._unknown}.get(name, self._known[::-1])
        random, damage = np.random.default_rng(2024), _DAMAGE.get(name, lambda view, _: view)
        for path, label in files[:count]:
            yield damage(np.asarray(read_image(path)), random), label

    def of(self, name: str, alpha: float = 0.5) -> Pool:
        count = SIZES[name] if alpha == 0.5 else round(OTHER_ALPHA_IMAGES * DEFAULT[name])
        mix = Mix.of(self.model.digest, self.model.adapters, coefficients(alpha))

        def compute() -> list[np.ndarray]:
            views, labels = zip(*self.images(name, count), strict=True)
            batch = self.model.manifest.preprocessing.batch
            outputs = run_in_batches(lambda some: self._backend.run(mix, batch(some)), views, 16)
            return [*outputs, np.array(labels)]

        return Pool(*saved(self._work / f"{name}-{alpha:g}.npz", compute))
