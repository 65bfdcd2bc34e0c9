"""The models that TRUST is tried on, each with a sample of calibration and of test images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.held_out import starters_held_out
from benchmarks.quality.reference import load_reference
from benchmarks.quality.runs import Run
from benchmarks.quality.scores import Outputs, msp
from benchmarks.saved import saved
from trustlora.calibration.tables import run_in_batches
from trustlora.datasets.corruptions import corrupt_at_random
from trustlora.datasets.folders import find_classes, find_images, read_image
from trustlora.engine.reference import ReferenceRunner
from trustlora.evaluation.protocols import mixture_weights
from trustlora.lora.mix import Mix, coefficients
from trustlora.model.folder import load_model
from trustlora.model.network import pick_device
from trustlora.settings import starter_folder

POOL = 1500
POOL_UNKNOWN = 400


@dataclass(frozen=True)
class Sample:
    """Wrong answers are oversampled, since they are what a ranking is judged by."""

    pixels: np.ndarray
    wrong: np.ndarray
    weights: np.ndarray
    """Back to the fixed mixture: 80% corrupted images and 20% unknown."""
    strata: np.ndarray
    msp: np.ndarray
    fused: np.ndarray


@dataclass(frozen=True)
class Subject:
    name: str
    backend: ReferenceRunner
    mix: Mix
    fused: Callable[[np.ndarray, np.ndarray], np.ndarray]
    pools: dict[str, Callable[[], tuple[list[np.ndarray], np.ndarray]]]
    """Views and labels, under `calibration` and `test`."""
    work: Path

    def run(self, views: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        return self.backend.run(self.mix, self.backend.network.preprocessing.batch(views))

    def sample(self, pool: str, size: int) -> Sample:
        """Half right answers, a quarter wrong ones and a quarter unknown images."""
        views, labels = self.pools[pool]()
        logits, features = saved(self.work / f"{pool}.npz", run_in_batches, self.run, views, 16)
        wrong = logits.argmax(axis=1) != labels
        strata = wrong.astype(int) + (labels < 0)
        counts = size // 2, size // 4, size // 4
        rows = np.concatenate([np.flatnonzero(strata == s)[:n] for s, n in enumerate(counts)])
        shares = np.bincount(strata, mixture_weights("fixed", labels >= 0, labels < 0, wrong))
        return Sample(
            self.backend.network.preprocessing.batch(views[row] for row in rows),
            wrong[rows],
            (shares / np.bincount(strata[rows]))[strata[rows]],
            strata[rows],
            msp(logits[rows], features[rows]),
            self.fused(logits[rows], features[rows]),
        )


def starter(data: Path, work: Path) -> Subject:
    model = load_model(starter_folder(), pick_device("auto"))
    mix = Mix.of(model.digest, model.adapters, coefficients(0.5))
    classes = find_classes(data / "cifar10/test").values()
    test = [(path, label) for label, paths in enumerate(classes) for path in paths]

    def pool(known: list[tuple[Path, int]], unknown: str) -> tuple[list[np.ndarray], np.ndarray]:
        random = np.random.default_rng(2024)
        known = [known[row] for row in random.permutation(len(known))[:POOL]]
        others = random.permutation(find_images(data / "outliers32" / unknown))[:POOL_UNKNOWN]
        views = [corrupt_at_random(np.asarray(read_image(path)), random) for path, _ in known]
        views += [np.asarray(read_image(path)) for path in others]
        return views, np.array([label for _, label in known] + [-1] * len(others))

    return Subject(
        "The starter",
        ReferenceRunner(model.network),
        mix,
        lambda *outputs: model.tables[mix.id].scorer("fused", *outputs)[0],
        {
            "calibration": partial(pool, starters_held_out(data), "calibration"),
            "test": partial(pool, test, "test"),
        },
        work / "trust-starter",
    )


def resnet(data: Path, work: Path, seed: int) -> Subject:
    """The quality benchmark's base."""
    reference, folder = load_reference(data), work / "resnet18.a1_in1k-64"
    run = Run(reference, "timm/resnet18.a1_in1k", 64, seed, folder)
    run.measure(["base"])

    def pool(*names: str) -> tuple[list[np.ndarray], np.ndarray]:
        images = sum((reference.sets[name] for name in names[1:]), reference.sets[names[0]])
        images = images.take(np.random.default_rng(2024).permutation(len(images)))
        return list(images), images.labels

    return Subject(
        f"ResNet-18, seed {seed}",
        ReferenceRunner(run.network),
        Mix.of("", {}, {}),
        Outputs(folder / f"seed-{seed}/base.npz").fused()[0],
        {
            "calibration": partial(pool, "calibration_corrupted", "calibration_unknown"),
            "test": partial(pool, "severity_2", "near", "far"),
        },
        folder / f"seed-{seed}/trust",
    )
