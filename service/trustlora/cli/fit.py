"""`trustlora fit`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from trustlora.cli.options import (
    AlphaStep,
    DeviceOption,
    NoImages,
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
        Path, typer.Argument(help="A folder per class, perhaps under train/val/test, or a CSV.")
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
        str, option("backbone", "A transformers or timm model: its hub name, or a folder.")
    ] = "facebook/dinov2-small",
    head: Annotated[
        Literal["auto", "keep", "new"], option("head", "auto keeps a trained classifier's own.")
    ] = "auto",
    no_adapters: Annotated[bool, option("no-adapters", "Add rejection, with no α dial.")] = False,
    bundle: Annotated[bool, option("bundle", "Copy the backbone in, to serve offline.")] = False,
    no_images: NoImages = False,
    image_size: Annotated[
        int | None, option("image-size", "In pixels. Default: 112, or a classifier's own.")
    ] = None,
    epochs: Annotated[float, option("epochs", "For the task delta and head.")] = 2,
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
    method: Annotated[Literal["trustlora"], option("method", "How to train.")] = "trustlora",
    seed: Seed = 0,
    device: DeviceOption = "auto",
    overwrite: Annotated[bool, option("overwrite", "Replace a model in OUT.")] = False,
    dry_run: Annotated[bool, option("dry-run", "Print the splits and the time, and stop.")] = False,
) -> None:
    """Train a model and calibrate it. If it is interrupted, the same command resumes."""
    from trustlora.cli.banner import describe_defaults
    from trustlora.model.manifest import Defaults
    from trustlora.training.fit import fit as run_fit
    from trustlora.training.options import FitOptions

    given = {name: value for name, value in locals().items() if name in FitOptions.model_fields}
    given["unknown_class"] = unknown_class or []
    given["adapter_epochs"] = epochs / 2 if adapter_epochs is None else adapter_epochs
    given["defaults"] = build(Defaults, {"max_risk": max_risk, "traffic": parse_shares(traffic)})
    options = build(FitOptions, given)
    with progress_bars() as progress:
        model = run_fit(options, progress, say)
    if model is not None:
        say(describe_defaults(model))
        say(f"Serve it with: trustlora serve --model {shlex.quote(str(out))}")
