"""Zero-shot, CoOp, LoCoOp and GaCoOp on SigLIP, at 1, 4 and 16 images a class.

    python -m benchmarks.methods.gacoop DATA WORK

DATA holds pacs/photo/CLASS/, cifar10/{train,test}/CLASS/ and outliers32/. It uses CUDA where
there is one. On a CPU, lower --test-images and --seeds.
"""

import argparse
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks.markdown import header, row
from benchmarks.methods.trials import QUIET, parser_for, percent, run_trials
from trustlora.datasets.folders import find_classes, find_images, read_image
from trustlora.datasets.views import UNKNOWN, Examples, ViewFile
from trustlora.evaluation import metrics
from trustlora.model.backbone import Backbone
from trustlora.model.heads import TextHead
from trustlora.model.network import Network, pick_device
from trustlora.model.source import find_source
from trustlora.training.prompts.gacoop import DIRECTIONS
from trustlora.training.prompts.text import TextTower
from trustlora.training.prompts.tuning import Embeddings, embed, tune

PACS_KNOWN = ("dog", "elephant", "giraffe", "guitar")
PACS_POOL = 48
VALIDATION_A_CLASS = 200
NATIVE_SIZES = {"pacs": 128, "cifar10": 32, "validation": 32}
METHODS = {
    "CoOp": DIRECTIONS["coop"],
    "LoCoOp": DIRECTIONS["locoop"],
    "GaCoOp": DIRECTIONS["gacoop"],
    "Both": lambda i, o: DIRECTIONS["locoop"](DIRECTIONS["gacoop"](i, o), o),
}

Labelled = list[tuple[Path, int]]


def images(data: Path, name: str) -> tuple[dict[str, list[Path]], Labelled]:
    """What each class's shots are drawn from, and the test images."""
    if name == "cifar10":
        pools, known = (find_classes(data / name / part) for part in ("train", "test"))
        unknown = find_images(data / "outliers32/test")
    elif name == "validation":
        classes = find_classes(data / "cifar10/train")
        pools = {c: paths[VALIDATION_A_CLASS:] for c, paths in classes.items()}
        known = {c: paths[:VALIDATION_A_CLASS] for c, paths in classes.items()}
        unknown = find_images(data / "outliers32/calibration")
    else:
        classes, random = find_classes(data / "pacs/photo"), np.random.default_rng(0)
        parts = {c: np.split(random.permutation(classes.pop(c)), [PACS_POOL]) for c in PACS_KNOWN}
        pools, known = ({c: list(own[side]) for c, own in parts.items()} for side in (0, 1))
        unknown = [path for paths in classes.values() for path in paths]
    test = [(path, number) for number, paths in enumerate(known.values()) for path in paths]
    return pools, test + [(path, UNKNOWN) for path in unknown]


class Task:
    def __init__(self, data: Path, name: str, backbone: str, most_test_images: int) -> None:
        self.pools, test = images(data, name)
        body, device = Backbone(source := find_source(backbone)), pick_device("auto")
        self.text, steps = TextTower(source, [*self.pools], device), body.reference_preprocessing()
        steps = steps.at_size(steps.input_size, NATIVE_SIZES[name])
        self._network = Network(body, self.text.head(self.text.template), steps).to(device)
        rows = np.random.default_rng(0).permutation(len(test))[:most_test_images]
        self.test = self.embedded([test[row] for row in rows])

    def embedded(self, chosen: Labelled) -> Embeddings:
        steps = self._network.preprocessing
        file, labels = ViewFile.temporary(steps.view_size), np.array([c for _, c in chosen])
        indices = np.array([file.append(steps.view(read_image(path))) for path, _ in chosen])
        return embed(self._network, Examples.ungrouped(file, indices, labels), QUIET)


shared_task = lru_cache(maxsize=1)(Task)


@torch.no_grad()
def measured(head: TextHead, test: Embeddings) -> dict[str, float]:
    pieces = zip(test.features.split(256), test.patches.split(256), strict=True)
    by_piece = [head.scores(whole, local.float()) for whole, local in pieces]
    scores = [torch.cat(parts).cpu().numpy() for parts in zip(*by_piece, strict=True)]
    known = (test.labels != UNKNOWN).cpu().numpy()
    right, ones = (head(test.features).argmax(1) == test.labels).cpu().numpy(), np.ones(len(known))
    figures = {"accuracy": float(right[known].mean())}
    for name, own in zip(head.score_names, scores, strict=True):
        figures[f"{name} auroc"] = float(metrics.auroc(own, known, ones))
        figures[f"{name} fpr95"] = float(metrics.fpr95(own, known, ones))
    return figures


def trial(options: argparse.Namespace, work: Path, name: str, seed: int) -> dict:
    task = shared_task(options.data, name, options.backbone, options.test_images)
    text, random, most = task.text, np.random.default_rng(seed), max(options.shots)
    drawn = [random.permutation(pool)[:most] for pool in task.pools.values()]
    shots = task.embedded([(paths[n], c) for n in range(most) for c, paths in enumerate(drawn)])
    results = {"0 Zero-shot": measured(text.head(text.template), task.test)}
    results["0 The untuned prompt"] = measured(text.head(text.start), task.test)
    for count, title in product(options.shots, options.methods):
        own = Embeddings(*(part[: count * len(drawn)] for part in vars(shots).values()))
        checkpoint = work / f"{count}-{title}.safetensors"
        prompt = tune(
            text,
            own,
            METHODS[title],
            options.epochs,
            seed,
            checkpoint,
            QUIET,
            options.learning_rate,
        )
        conflicts = {"conflicts": float(prompt.conflicts / prompt.steps)}
        results[f"{count} {title}"] = measured(text.head(prompt.context), task.test) | conflicts
    return results


def main() -> None:
    parser = parser_for(__doc__, seeds=3)
    parser.add_argument("--backbone", default="google/siglip-base-patch16-224")
    parser.add_argument(
        "--sets",
        nargs="+",
        choices=NATIVE_SIZES,
        default=["pacs", "cifar10"],
        help="Settings are chosen on `validation`, which has no test image.",
    )
    parser.add_argument("--shots", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--epochs", type=float, default=50)
    parser.add_argument("--learning-rate", type=float, help="By default, the one that `fit` uses.")
    parser.add_argument("--test-images", type=int, default=10_000)
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=METHODS,
        default=[*METHODS],
        help="Both is GaCoOp's step + 0.25·G_o.",
    )
    options = parser.parse_args()
    seeds = range(options.seeds)
    results = run_trials(trial, options, "gacoop", list(product(options.sets, seeds)))
    columns = {"Accuracy": "accuracy", "MCM: AUROC": "mcm auroc", "FPR95": "mcm fpr95"}
    columns |= {"GL-MCM: AUROC": "gl_mcm auroc", "FPR95 ": "gl_mcm fpr95", "Conflicts": "conflicts"}
    for name in options.sets:
        print(header("Shots", name, *map(str.strip, columns)))
        for title, first in results[name, 0].items():
            runs = [results[name, seed][title] for seed in seeds]
            cells = (
                percent(run[key] for run in runs) if key in first else ""
                for key in columns.values()
            )
            print(row(*title.split(" ", 1), *cells))


if __name__ == "__main__":
    main()
