"""Merges of three PACS adapters, on a base that was fitted to photos.

    python -m benchmarks.methods.sourcejs DATA WORK

DATA holds pacs/{photo,cartoon,sketch}/CLASS/. It uses CUDA where there is one.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.commands import link
from benchmarks.markdown import header, row
from benchmarks.methods.trials import QUIET, parser_for, percent, run_trials
from trustlora.calibration.offline import OfflineRunner
from trustlora.cli.main import app
from trustlora.datasets.listing import list_labelled
from trustlora.datasets.reader import Reader
from trustlora.datasets.views import Examples, ViewFile
from trustlora.images.preprocess import Preprocessing
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.lora.peft_files import read_adapter
from trustlora.model.backbone import Backbone
from trustlora.model.folder import load_model
from trustlora.model.network import pick_device
from trustlora.model.source import hub_source
from trustlora.training.hold_out import hold_out
from trustlora.training.merging.merge import Merger
from trustlora.training.merging.one_adapter import weighted_sum

DOMAINS = ("photo", "cartoon", "sketch")
TEST_SHARE, UNLABELLED = 0.4, 128
MERGES = {
    "Uniform": ("uniform", False),
    "TIES": ("ties", False),
    "Entropy": ("entropy", False),
    "Entropy, per layer": ("entropy", True),
    "SourceJS": ("sourcejs", False),
    "SourceJS, per layer": ("sourcejs", True),
}


def split(source: Path, steps: Preprocessing, seed: int, training: Path) -> tuple[Examples, ...]:
    """Links the training images, and returns the unlabelled and the test ones."""
    entries = list_labelled(source, print)
    numbers = {label: n for n, label in enumerate(sorted({entry.label for entry in entries}))}
    reader = Reader(steps, ViewFile.temporary(steps.view_size), QUIET, lambda _: None)
    rest, test = hold_out(reader.read({"": entries}, numbers)[""], TEST_SHARE, seed)
    rest, unlabelled = hold_out(rest, UNLABELLED / len(rest), seed)
    link(training, map(reader.path, rest.indices))
    return unlabelled, test


def command(out: Path, *arguments: object) -> None:
    if not out.exists():
        app([*map(str, arguments), "--out", str(out)], standalone_mode=False)


def trial(options: argparse.Namespace, work: Path, seed: int) -> dict:
    steps = Backbone(hub_source("facebook/dinov2-small")).reference_preprocessing()
    steps = steps.at_size(options.image_size)
    images = {
        d: split(options.data / "pacs" / d, steps, seed, work / "images" / d) for d in DOMAINS
    }
    base = work / "base"
    more = "--no-adapters", "--held-out", 0.1, "--image-size", options.image_size, "--seed", seed
    command(base, "fit", work / "images/photo", *more)
    for domain in DOMAINS:
        command(work / domain, "adapt", base, "--data", work / "images" / domain, "--seed", seed)
    model = load_model(base, pick_device("auto"))
    experts = {domain: read_adapter(work / domain, model.layers) for domain in DOMAINS}
    runner = OfflineRunner(model.network, QUIET)

    def measured(adapter: Adapter, g: torch.Tensor | None = None) -> dict:
        mix, accuracies = Mix.of("", {"": adapter}, {"": 1}), {}
        for domain, (_, test) in images.items():
            logits = runner.run("", mix, test, len(test))[0]
            accuracies[domain] = float(np.mean(logits.argmax(axis=1) == test.labels))
        return {"accuracies": accuracies, "coefficients": None if g is None else g.tolist()}

    results = {"The base": measured(Adapter({}))}
    results |= {f"The {domain} expert": measured(expert) for domain, expert in experts.items()}
    ones = torch.ones(1, len(DOMAINS))
    results["Their plain sum"] = measured(weighted_sum([*experts.values()], ones), ones)
    merger = Merger(model.network, {d: (experts[d], [*images[d][0]]) for d in DOMAINS}, QUIET)
    for title, (method, per_layer) in MERGES.items():
        merged = merger.merge(method, per_layer=per_layer, steps=options.steps, seed=seed)
        results[title] = measured(merged.adapter, merged.coefficients)
    return results


def main() -> None:
    parser = parser_for(__doc__, seeds=3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--image-size", type=int, default=112)
    options = parser.parse_args()
    keys = [(seed,) for seed in range(options.seeds)]
    runs = list(run_trials(trial, options, "sourcejs", keys).values())

    def means(title: str) -> np.ndarray:
        return np.array([np.mean([*run[title]["accuracies"].values()]) for run in runs])

    print(header("Accuracy in %", *DOMAINS, "Mean", "Over uniform", "Coefficients"))
    for title in runs[0]:
        cells = [percent(run[title]["accuracies"][domain] for run in runs) for domain in DOMAINS]
        g = [run[title]["coefficients"] for run in runs]
        span = f"{np.min(g):.2f} to {np.max(g):.2f}" if g[0] else ""
        print(
            row(
                title, *cells, percent(means(title)), percent(means(title) - means("Uniform")), span
            )
        )


if __name__ == "__main__":
    main()
