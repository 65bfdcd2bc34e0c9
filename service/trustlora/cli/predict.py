"""`trustlora predict`."""

import asyncio
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trustlora.cli.formats import WRITERS, Format, Row
from trustlora.cli.options import DeviceOption, build, option
from trustlora.cli.output import progress_bars, say
from trustlora.errors import TrustLoraError
from trustlora.settings import DEFAULT_TENANT, Precision, Settings

if TYPE_CHECKING:
    from trustlora.app import Service
    from trustlora.tenants.plan import Plan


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
    from trustlora.app import build_service
    from trustlora.cli.banner import describe_plan
    from trustlora.datasets.folders import expand_paths
    from trustlora.images.sample_range import describe_warning
    from trustlora.registry.startup import StandIn
    from trustlora.store.copies import scratch_copy

    files = expand_paths(paths)
    # Nothing listens here, so a TRUSTLORA_HOST meant for the server must not get in the way.
    # Trying other back ends would take longer than most runs.
    own = {"host": "127.0.0.1", "backend": "torch", "precision": precision, "device": device}
    settings = build(Settings, own | ({"model": model} if model else {}))
    # No table is made here, so the calibration images need not be read, or even be there.
    alone = StandIn(with_images=False)
    changes = {"alpha": alpha, "max_risk": max_risk, "allow_estimate": True}
    if not allow_estimate:
        del changes["allow_estimate"]
    with scratch_copy(None) as database, build_service(settings, database, alone) as service:
        default = service.tenants.get(DEFAULT_TENANT)
        plan = service.tenants.with_changes(default, changes, checked=True).plan
        say(describe_plan(plan))
        results = asyncio.run(_classify_all(service, plan, files))
    facts = {"alpha": plan.policy.alpha, "calibration": plan.calibration}
    rows = [{"path": str(path)} | facts | own for path, own in zip(files, results, strict=True)]
    WRITERS[output](rows)
    warnings = [row.get("image_warning") for row in results]
    for warning in dict.fromkeys(filter(None, warnings)):
        doubted = [path for path, its in zip(files, warnings, strict=True) if its == warning]
        say(describe_warning(warning, doubted))
    if any("error" in row for row in rows):
        raise typer.Exit(1)


async def _classify_all(service: "Service", plan: "Plan", paths: list[Path]) -> list[Row]:
    """Each file's verdict or error. Ids, audit marks and drift belong to a running service."""
    rows: list[Row] = []
    step = min(service.settings.max_batch_size, service.settings.queue_size)
    with progress_bars(transient=True) as progress:
        bar = progress.add_task("Predicting", total=len(paths))
        for start in range(0, len(paths), step):
            files = list(map(_read, paths[start : start + step]))
            found = await service.pipeline.classify(service.runtime, DEFAULT_TENANT, plan, files)
            for result in found.with_errors(found.verdicts(top_k=1)):
                if isinstance(result, TrustLoraError):
                    rows.append({"error": {"code": result.code, "message": str(result)}})
                else:
                    rows.append(asdict(result))
            progress.advance(bar, len(files))
    return rows


def _read(path: Path) -> bytes | TrustLoraError:
    from trustlora.datasets.folders import read_file

    try:
        return read_file(path)
    except TrustLoraError as error:
        return error
