"""`trustlora predict`."""

import asyncio
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from trustlora.cli.formats import WRITERS, Format
from trustlora.cli.options import DeviceOption, build, option
from trustlora.cli.output import progress_bars, say
from trustlora.settings import Precision, Settings


def predict(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images, or folders.")],
    model: Annotated[Path | None, option("model", "Model folder. Default: the starter.")] = None,
    alpha: Annotated[float, option("alpha", "0 favours damaged images, 1 unknown ones.")] = 0.5,
    max_risk: Annotated[
        float | None, option("max-risk", "Share of accepted answers that may be wrong.")
    ] = None,
    allow_estimate: Annotated[
        bool, option("allow-estimate", "Even if --max-risk cannot be certified.")
    ] = False,
    output: Annotated[Format, option("format", "How to print the answers.")] = "table",
    precision: Annotated[Precision, option("precision", "auto takes the quicker.")] = "float32",
    device: DeviceOption = "auto",
) -> None:
    """Label image files without a server. Exits with 1 if any file could not be answered."""
    from trustlora.cli.banner import describe_plan
    from trustlora.datasets.folders import expand_paths
    from trustlora.inference.files import predict_files
    from trustlora.model.folder import load_model
    from trustlora.model.network import pick_device
    from trustlora.monitoring.metrics import Metrics
    from trustlora.registry.runtime import Predictor
    from trustlora.tenants.plan import Planner
    from trustlora.tenants.policy import amend

    files = expand_paths(paths)
    # Nothing listens here, so a TRUSTLORA_HOST meant for the server must not get in the way.
    # Trying other back ends would take longer than most runs.
    own = {"host": "127.0.0.1", "backend": "torch", "precision": precision}
    settings = build(Settings, own | ({"model": model} if model else {}))
    loaded = load_model(settings.model, pick_device(device))
    planner = Planner(loaded)
    changes = {"alpha": alpha, "max_risk": max_risk} | (
        {"allow_estimate": True} if allow_estimate else {}
    )
    policy = amend(planner.defaults, changes, planner.defaults)
    plan = planner.checked_plan(policy, loaded.adapters)
    say(describe_plan(plan))

    with closing(Predictor(loaded, settings, Metrics())) as predictor:
        with progress_bars(transient=True) as progress:
            bar = progress.add_task("Predicting", total=len(files))
            work = predict_files(
                predictor, plan, files, settings, lambda n: progress.advance(bar, n)
            )
            results = asyncio.run(work)
        rows = [
            {"path": str(path), "alpha": policy.alpha, "calibration": plan.calibration} | result
            for path, result in zip(files, results, strict=True)
        ]
    WRITERS[output](rows)
    if any("error" in row for row in rows):
        raise typer.Exit(1)
