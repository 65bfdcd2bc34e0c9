"""`trustlora predict`."""

import asyncio
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trustlora.cli.formats import WRITERS, Format, Row
from trustlora.cli.options import DatabaseUrl, DeviceOption, StateDir, StoredTenant, build, option
from trustlora.cli.output import progress_bars, say
from trustlora.errors import TrustLoraError
from trustlora.settings import DEFAULT_TENANT, Precision, Settings

if TYPE_CHECKING:
    from trustlora.app import Service
    from trustlora.tenants.tenant import Tenant


def predict(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images, or folders.")],
    model: Annotated[
        Path | None, option("model", "Model folder. Default: --tenant's, or the starter.")
    ] = None,
    alpha: Annotated[
        float | None, option("alpha", "0 favours damaged images, 1 unknown ones. Default: 0.5.")
    ] = None,
    max_risk: Annotated[
        float | None, option("max-risk", "Share of accepted answers that may be wrong.")
    ] = None,
    allow_estimate: Annotated[
        bool, option("allow-estimate", "Even if --max-risk cannot be certified.")
    ] = False,
    tenant: StoredTenant = None,
    state_dir: StateDir = None,
    database_url: DatabaseUrl = None,
    output: Annotated[Format, option("format", "How to print the answers.")] = "table",
    precision: Annotated[
        Precision, option("precision", "auto takes the quicker float. int8 is for a CPU.")
    ] = "float32",
    device: DeviceOption = "auto",
) -> None:
    """Label image files without a server. Exits with 1 if any file could not be answered."""
    from trustlora.app import build_service
    from trustlora.cli.banner import describe_plan, describe_tenant
    from trustlora.cli.stored_tenant import check_tenant_is_named, stored_tenant
    from trustlora.datasets.folders import expand_paths
    from trustlora.images.sample_range import describe_warning
    from trustlora.registry.startup import StandIn
    from trustlora.store.copies import scratch_copy

    check_tenant_is_named(tenant, state_dir, database_url)
    files = expand_paths(paths)
    # Nothing listens here, so a TRUSTLORA_HOST meant for the server must not get in the way.
    # Trying other back ends would take longer than most runs.
    backend = "auto" if precision == "int8" else "torch"
    own = {"host": "127.0.0.1", "backend": backend, "precision": precision, "device": device}
    settings = build(Settings, own | ({"model": model} if model else {}))
    given = {"alpha": alpha, "max_risk": max_risk, "allow_estimate": allow_estimate or None}
    changes = {name: value for name, value in given.items() if value is not None}
    with ExitStack() as stack:
        if tenant is None:
            # No table is made here, so the calibration images need not be read, or even be there.
            database, alone = stack.enter_context(scratch_copy(None)), StandIn(with_images=False)
            service = stack.enter_context(build_service(settings, database, alone))
            own_tenant = service.tenants.get(DEFAULT_TENANT)
        else:
            stored = stored_tenant(settings, tenant, model, state_dir, database_url)
            service, own_tenant = stack.enter_context(stored)
        chosen = service.tenants.with_changes(own_tenant, changes, checked=True)
        say(describe_tenant(chosen) if chosen.standing.warning else describe_plan(chosen.plan))
        results = asyncio.run(_classify_all(service, chosen, files))
    facts = {"alpha": chosen.plan.policy.alpha, "calibration": chosen.standing.calibration}
    rows = [{"path": str(path)} | facts | own for path, own in zip(files, results, strict=True)]
    WRITERS[output](rows)
    warnings = [row.get("image_warning") for row in results]
    for warning in dict.fromkeys(filter(None, warnings)):
        doubted = [path for path, its in zip(files, warnings, strict=True) if its == warning]
        say(describe_warning(warning, doubted))
    if any("error" in row for row in rows):
        raise typer.Exit(1)


async def _classify_all(service: "Service", tenant: "Tenant", paths: list[Path]) -> list[Row]:
    """Each file's verdict or error. Ids, audit marks and drift belong to a running service."""
    rows: list[Row] = []
    step = min(service.settings.max_batch_size, service.settings.queue_size)
    with progress_bars(transient=True) as progress:
        bar = progress.add_task("Predicting", total=len(paths))
        for start in range(0, len(paths), step):
            files = list(map(_read, paths[start : start + step]))
            found = await service.pipeline.classify(tenant.runtime, tenant.name, tenant.plan, files)
            verdicts = found.verdicts(top_k=1, withheld_for=tenant.standing.withholds_for)
            for result in found.with_errors(verdicts):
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
