"""SaGD against the base and plain adversarial training, on CIFAR-10 with DINOv2-S.

    python -m benchmarks.methods.sagd DATA WORK

DATA is as for `benchmarks.quality`. It uses CUDA where there is one, and takes days without.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from benchmarks.markdown import header, row
from benchmarks.methods.trials import QUIET, parser_for, percent, run_trials
from benchmarks.quality.reference import load_reference
from trustlora.calibration.offline import OfflineRunner
from trustlora.datasets.views import Examples
from trustlora.decision.scorer import Scorer, fit_scorer
from trustlora.decision.traffic import Kind, Traffic
from trustlora.evaluation import metrics
from trustlora.evaluation.robustness import Perturber
from trustlora.lora.mix import Mix
from trustlora.model.backbone import Backbone
from trustlora.model.heads import Head
from trustlora.model.network import Network, pick_device
from trustlora.model.source import hub_source
from trustlora.training.sagd.neighbours import with_neighbours
from trustlora.training.sagd.objective import Recipe, train_sagd
from trustlora.training.sagd.sharpness import uphill
from trustlora.training.stages import Trainer

EPSILON = 8
KINDS = ("none", "fgsm", "pgd", "jitter", "score")
VARIANTS = {
    "base": ("The base", None),
    "adversarial": (
        "Plain adversarial training",
        {"perturbation": "pgd", "geometry": False, "sharpness_radius": 0},
    ),
    "sagd": ("SaGD", {}),
    "no-sharpness": ("Without sharpness", {"sharpness_radius": 0}),
    "no-jitter": ("Without Jitter", {"perturbation": None}),
}


def outputs(network: Network, examples: Examples) -> tuple[np.ndarray, ...]:
    return OfflineRunner(network, QUIET).run("", Mix.of("", {}, {}), examples, len(examples))


def fitted_scorer(network: Network, sets: dict[str, Examples]) -> Scorer:
    parts = [sets[f"calibration_{kind.name.lower()}"] for kind in Kind]
    images, kinds = parts[0] + parts[1] + parts[2], np.repeat([*Kind], [*map(len, parts)])
    groups = (parts[0] + parts[0] + parts[2]).groups
    more = {"traffic": Traffic(0.3, 0.1), "real_unknowns": True, "head_scores": ("knn",)}
    return fit_scorer(*outputs(network, images)[:2], images.labels, kinds, groups, **more)[0]


def sharpness(network: Network, examples: Examples) -> float:
    """The rise in cross-entropy when the adapted weights move 0.05 uphill."""
    weights = [network.backbone.layer(name).weight for name in network.backbone.layers]
    pixels, labels = network.preprocessing.batch(examples), torch.tensor(examples.labels)

    def loss() -> torch.Tensor:
        return functional.cross_entropy(network(pixels)[0], labels.to(network.device))

    for weight in weights:
        weight.requires_grad_(True)
    (before := loss()).backward()
    with uphill(weights, 0.05), torch.no_grad():
        rise = loss() - before
    network.requires_grad_(False)
    return float(rise)


def trial(options: argparse.Namespace, work: Path, variant: str, seed: int) -> dict:
    reference, body = load_reference(options.data), Backbone(hub_source("facebook/dinov2-small"))
    steps, sets = body.reference_preprocessing().at_size(options.image_size, 32), reference.sets
    network = Network(body, Head(384, 10), steps).to(pick_device("auto"))
    training = reference.training.take(np.arange(options.training_images))
    if (changes := VARIANTS[variant][1]) is None:
        Trainer(network, training, seed, work, QUIET).base(2)
    else:
        recipe = replace(Recipe(EPSILON, options.epochs), **changes)
        train_sagd(network, training, recipe, seed, work / "sagd.safetensors", QUIET)
    network.head = with_neighbours(network, training, seed, QUIET)
    scorer = fitted_scorer(network, sets)

    known, unknown = sets["clean"], sets["near"] + sets["far"]
    if options.validation:
        known, unknown = sets["calibration_clean"], sets["calibration_unknown"]
    known, unknown = (
        part.take(np.arange(len(part))[: options.images]) for part in (known, unknown)
    )
    perturb = Perturber(network, scorer, "knn", EPSILON, options.steps, seed, QUIET)
    found = {kind: outputs(network, perturb(kind, known) + unknown) for kind in KINDS[1:-1]}
    found["none"] = outputs(network, known + unknown)
    is_known = np.arange(len(known) + len(unknown)) < len(known)
    results = {
        "accuracy": {
            k: float(np.mean(o[0][is_known].argmax(1) == known.labels)) for k, o in found.items()
        },
        "sharpness": sharpness(network, known.take(np.arange(min(len(known), 256)))),
    }
    for score in ("knn", "fused", "msp") if variant == "base" else ("knn",):
        found["score"] = outputs(network, replace(perturb, score=score)("score", known + unknown))
        results[score] = {
            kind: float(metrics.auroc(scorer(score, *own)[0], is_known, np.ones(len(is_known))))
            for kind, own in found.items()
        }
    return results


def main() -> None:
    parser = parser_for(__doc__, seeds=1)
    parser.add_argument("--epochs", type=float, default=5)
    parser.add_argument("--training-images", type=int, default=10_000)
    parser.add_argument("--images", type=int, default=1000, help="Known, and as many unknown.")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--steps", type=int, default=20, help="Of each perturbation in the test.")
    parser.add_argument("--validation", action="store_true", help="For choosing settings.")
    options = parser.parse_args()
    seeds, name = range(options.seeds), "sagd-validation" if options.validation else "sagd"
    results = run_trials(trial, options, name, list(product(VARIANTS, seeds)))

    def cells(variant: str, figure: str, kinds: tuple[str, ...]) -> list[str]:
        return [percent(results[variant, seed][figure][kind] for seed in seeds) for kind in kinds]

    print(header("AUROC", "Score", *KINDS))
    for variant, (title, _) in VARIANTS.items():
        for score in sorted(results[variant, 0].keys() - {"accuracy", "sharpness"}):
            print(row(title, f"`{score}`", *cells(variant, score, KINDS)))
    print(header("Accuracy", *KINDS[:-1], "Sharpness"))
    for variant, (title, _) in VARIANTS.items():
        rise = np.mean([results[variant, seed]["sharpness"] for seed in seeds])
        print(row(title, *cells(variant, "accuracy", KINDS[:-1]), f"{rise:.2f}"))


if __name__ == "__main__":
    main()
