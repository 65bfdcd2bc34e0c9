"""`trustlora fit`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from trustlora.cli.options import build, option
from trustlora.cli.output import progress_bars, say
from trustlora.errors import InvalidInput
from trustlora.settings import Device


def fit(
    data: Annotated[Path, typer.Argument(help="A folder with one folder of images per class.")],
    out: Annotated[Path, option("out", "Where to write the model.")],
    outliers: Annotated[Path, option("outliers", "Images of none of the classes, to train on.")],
    unknown: Annotated[
        Path | None, option("unknown", "Images of yet other classes, to certify on.")
    ] = None,
    calibration: Annotated[
        Path | None,
        option("calibration", "Labelled images to calibrate on, instead of --held-out."),
    ] = None,
    held_out: Annotated[float, option("held-out", "Share of DATA kept for calibration.")] = 0.375,
    backbone: Annotated[
        str, option("backbone", "A transformers or timm model: its hub name, or a folder.")
    ] = "facebook/dinov2-small",
    image_size: Annotated[int, option("image-size", "The network's input, in pixels.")] = 112,
    epochs: Annotated[float, option("epochs", "For the task delta and head.")] = 2,
    adapter_epochs: Annotated[
        float | None, option("adapter-epochs", "For each adapter. Default: half of --epochs.")
    ] = None,
    alpha_step: Annotated[float, option("alpha-step", "Spacing of calibration tables.")] = 0.25,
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
    seed: Annotated[int, option("seed", "For the splits, the weights and the augmentation.")] = 0,
    device: Annotated[Device, option("device", "auto is CUDA if there is one.")] = "auto",
    overwrite: Annotated[bool, option("overwrite", "Replace a model in OUT.")] = False,
) -> None:
    """Train a model and calibrate it. If it is interrupted, the same command resumes."""
    from trustlora.cli.banner import describe_plan
    from trustlora.model.manifest import Defaults
    from trustlora.serving.plan import Planner
    from trustlora.training.fit import fit as run_fit
    from trustlora.training.options import FitOptions

    given = {name: value for name, value in locals().items() if name in FitOptions.model_fields}
    given["adapter_epochs"] = epochs / 2 if adapter_epochs is None else adapter_epochs
    given["defaults"] = build(Defaults, {"max_risk": max_risk, "traffic": _parse_shares(traffic)})
    options = build(FitOptions, given)
    with progress_bars() as progress:
        model = run_fit(options, progress, say)
    planner = Planner(model)
    say(f"Default policy: {describe_plan(planner.plan(planner.defaults, model.adapters))}.")
    say(f"Serve it with: trustlora serve --model {shlex.quote(str(out))}")


def _parse_shares(text: str) -> dict[str, float]:
    try:
        pairs = [item.split("=") for item in text.split(",")]
        return {name.strip().lower(): float(share) for name, share in pairs}
    except ValueError:
        raise InvalidInput(f"--traffic {text!r} is not like corrupted=0.3,unknown=0.1.") from None
