"""Zero-shot, CoOp, LoCoOp and GaCoOp on SigLIP, at 1, 4 and 16 images a class.

    python -m benchmarks.methods.gacoop DATA WORK

DATA holds pacs/photo/CLASS/, cifar10/{train,test}/CLASS/ and outliers32/test/. It uses CUDA where
there is one. On a CPU, lower --test-images and --seeds.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks.markdown import header, row
from benchmarks.methods.trials import QUIET, parser_for, percent, run_trials
from trustlora.evaluation import metrics
from trustlora.images.folders import find_classes, find_images, read_image
from trustlora.images.views import UNKNOWN, Examples, ViewFile
from trustlora.model.backbone import Backbone
from trustlora.model.heads import TextHead
from trustlora.model.network import Network, pick_device
from trustlora.model.source import find_source
from trustlora.training.prompts.gacoop import DIRECTIONS
from trustlora.training.prompts.text import TextTower
from trustlora.training.prompts.tuning import Embedded, embed, tune

SHOTS = (1, 4, 16)
PACS_KNOWN = ("dog", "elephant", "giraffe", "guitar")
NATIVE_SIZES = {"pacs": 128, "cifar10": 32}
METHODS = {
    "CoOp": DIRECTIONS["coop"],
    "LoCoOp": DIRECTIONS["locoop"],
    "GaCoOp": DIRECTIONS["gacoop"],
    "GaCoOp + 0.25·G_o": lambda i, o: DIRECTIONS["locoop"](DIRECTIONS["gacoop"](i, o), o),
}

Labelled = list[tuple[Path, int]]


def task(data: Path, name: str, seed: int) -> tuple[list[str], list[list[Path]], Labelled]:
    """The classes, 16 shots of each, and the test images."""
    random = np.random.default_rng(seed)
    classes = find_classes(data / ("pacs/photo" if name == "pacs" else "cifar10/train"))
    shuffled = {label: list(random.permutation(paths)) for label, paths in classes.items()}
    if name == "pacs":
        known = {label: shuffled[label][max(SHOTS) :] for label in PACS_KNOWN}
        unknown = [path for label in classes if label not in known for path in classes[label]]
    else:
        known, unknown = find_classes(data / "cifar10/test"), find_images(data / "outliers32/test")
    test = [(path, number) for number, paths in enumerate(known.values()) for path in paths]
    shots = [shuffled[label][: max(SHOTS)] for label in known]
    return list(known), shots, test + [(path, UNKNOWN) for path in unknown]


@torch.no_grad()
def measured(head: TextHead, test: Embedded) -> dict[str, float]:
    pieces = zip(test.features.split(256), test.patches.split(256), strict=True)
    scores = torch.cat([head.scores(whole, local.float()) for whole, local in pieces]).cpu().numpy()
    known = (test.labels != UNKNOWN).cpu().numpy()
    right, ones = (head(test.features).argmax(1) == test.labels).cpu().numpy(), np.ones(len(known))
    figures = {"accuracy": float(right[known].mean())}
    for name, own in zip(head.own_scores, scores.T, strict=True):
        figures[f"{name} auroc"] = float(metrics.auroc(own, known, ones))
        figures[f"{name} fpr95"] = float(metrics.fpr95(own, known, ones))
    return figures


def trial(options: argparse.Namespace, work: Path, name: str, seed: int) -> dict:
    labels, shots, test_images = task(options.data, name, seed)
    backbone, device = Backbone(source := find_source(options.backbone)), pick_device("auto")
    text, steps = TextTower(source, labels, device), backbone.reference_preprocessing()
    steps = steps.at_size(steps.input_size, NATIVE_SIZES[name])
    network = Network(backbone, text.head(text.template), steps).to(device)
    file = ViewFile.temporary(steps.view_size)

    def embedded(images: Labelled) -> Embedded:
        indices = np.array([file.append(steps.view(read_image(path))) for path, _ in images])
        return embed(
            network, Examples.ungrouped(file, indices, np.array([c for _, c in images])), QUIET
        )

    rows = np.random.default_rng(0).permutation(len(test_images))[: options.test_images]
    test = embedded([test_images[row] for row in rows])
    results = {"0 Zero-shot": measured(text.head(text.template), test)}
    for count in SHOTS:
        own = embedded([(path, c) for c, paths in enumerate(shots) for path in paths[:count]])
        for number, (title, direction) in enumerate(METHODS.items()):
            checkpoint = work / f"{count}-{number}.safetensors"
            prompt = tune(text, own, direction, options.epochs, seed, checkpoint, QUIET)
            conflicts = {"conflicts": float(prompt.conflicts / prompt.steps)}
            results[f"{count} {title}"] = measured(text.head(prompt.context), test) | conflicts
    return results


def main() -> None:
    parser = parser_for(__doc__, seeds=3)
    parser.add_argument("--backbone", default="google/siglip-base-patch16-224")
    parser.add_argument("--epochs", type=float, default=50)
    parser.add_argument("--test-images", type=int, default=10_000)
    options = parser.parse_args()
    seeds = range(options.seeds)
    results = run_trials(trial, options, "gacoop", list(product(NATIVE_SIZES, seeds)))
    columns = {"Accuracy": "accuracy", "MCM: AUROC": "mcm auroc", "FPR95": "mcm fpr95"}
    columns |= {"GL-MCM: AUROC": "gl_mcm auroc", "FPR95 ": "gl_mcm fpr95", "Conflicts": "conflicts"}
    for name in NATIVE_SIZES:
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
