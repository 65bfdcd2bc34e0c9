"""The `trustlora fit` command, which trains and calibrates a model."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from trustlora.cli.options import (
    AlphaStep,
    DeviceOption,
    NoImages,
    Recipe,
    Seed,
    Unknown,
    UnknownClass,
    build,
    option,
    parse_shares,
)
from trustlora.cli.output import progress_bars, say


def fit(
    data: Annotated[
        Path,
        typer.Argument(
            help="A folder, a label file or a zip. For zero-shot, a .txt of names will do."
        ),
    ],
    out: Annotated[Path, option("out", "Where to write the model.")],
    outliers: Annotated[
        Path | None, option("outliers", "Images of no class, to train on. Default: synthetic.")
    ] = None,
    unknown: Unknown = None,
    unknown_class: UnknownClass = None,
    calibration: Annotated[
        Path | None, option("calibration", "Labelled images that the model never trains on.")
    ] = None,
    held_out: Annotated[
        float | None, option("held-out", "Share of DATA for calibration. Default: for --max-risk.")
    ] = None,
    backbone: Annotated[
        str | None,
        option("backbone", "A hub name or a folder. Default: DINOv2-S, or SigLIP for a prompt."),
    ] = None,
    head: Annotated[
        Literal["auto", "keep", "new"], option("head", "auto keeps a trained classifier's own.")
    ] = "auto",
    no_adapters: Annotated[bool, option("no-adapters", "Add rejection, with no α dial.")] = False,
    quick: Annotated[
        bool, option("quick", "Only a head on frozen features, in about a minute. No α dial.")
    ] = False,
    recipe: Recipe = None,
    bundle: Annotated[bool, option("bundle", "Copy the backbone in, to serve offline.")] = False,
    no_images: NoImages = False,
    image_size: Annotated[
        int | None,
        option("image-size", "In pixels. Default: 112, or a classifier's or SigLIP's own."),
    ] = None,
    epochs: Annotated[
        float | None, option("epochs", "Default: 2, 5 for sagd, and 50 for a prompt.")
    ] = None,
    adapter_epochs: Annotated[
        float | None, option("adapter-epochs", "For each adapter. Default: half of --epochs.")
    ] = None,
    alpha_step: AlphaStep = 0.25,
    table_share: Annotated[
        float,
        option("table-share", "Share of the calibration images for tables other than α = 0.5."),
    ] = 1,
    max_risk: Annotated[float, option("max-risk", "New tenants' error budget.")] = 0.05,
    traffic: Annotated[
        str, option("traffic", "New tenants' traffic.")
    ] = "corrupted=0.3,unknown=0.1",
    adapters_out: Annotated[
        Path | None, option("adapters-out", "Where to write the adapters. Default: OUT/adapters.")
    ] = None,
    method: Annotated[
        Literal["trustlora", "gacoop", "locoop", "coop", "zero-shot", "sagd"],
        option("method", "gacoop and the next three use a prompt. sagd is for perturbed inputs."),
    ] = "trustlora",
    shots: Annotated[
        int | None, option("shots", "Images a class that tune a prompt. Default: 16.")
    ] = None,
    epsilon: Annotated[
        int | None, option("epsilon", "For sagd: the perturbations' size, of 255. Default: 8.")
    ] = None,
    seed: Seed = 0,
    device: DeviceOption = "auto",
    overwrite: Annotated[bool, option("overwrite", "Replace a model in OUT.")] = False,
    dry_run: Annotated[
        bool, option("dry-run", "Print the layout, splits and time, and stop.")
    ] = False,
) -> None:
    """Train a model and calibrate it. If it is interrupted, the same command resumes."""
    from trustlora.cli.banner import describe_defaults
    from trustlora.model.manifest import Defaults
    from trustlora.training.fit import fit as run_fit
    from trustlora.training.options import FitOptions

    given = {name: value for name, value in locals().items() if name in FitOptions.model_fields}
    given["unknown_class"] = unknown_class or []
    given["defaults"] = build(Defaults, {"max_risk": max_risk, "traffic": parse_shares(traffic)})
    options = build(FitOptions, given)
    with progress_bars() as progress:
        model = run_fit(options, progress, say)
    if model is not None:
        say(describe_defaults(model))
        say(f"Serve it with: trustlora serve --model {shlex.quote(str(out))}")
