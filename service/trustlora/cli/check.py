"""`trustlora check`."""

import typer

from trustlora.cli.options import (
    DatabaseUrl,
    DeviceOption,
    ModelFolder,
    StateDir,
    existing_database,
)
from trustlora.cli.output import printable
from trustlora.errors import InvalidModel, NotFound, some


def check(
    model: ModelFolder,
    state_dir: StateDir = None,
    database_url: DatabaseUrl = None,
    device: DeviceOption = "auto",
) -> None:
    """Verify a model, and say what serving it would do to each tenant. Nothing is changed.

    Exits with 1 if the model is damaged, if a tenant would have every answer rejected, or if
    audited labels show a tenant's error budget broken.
    """
    from trustlora.app import build_service
    from trustlora.cli.banner import describe_tenant
    from trustlora.model.fingerprints import read_fingerprints
    from trustlora.model.folder import load_model
    from trustlora.model.network import pick_device
    from trustlora.settings import COMMAND_SETTINGS, DEFAULT_TENANT
    from trustlora.store.copies import scratch_copy
    from trustlora.store.location import name_of

    try:
        location = existing_database(state_dir, database_url)
    except NotFound:
        if state_dir or database_url:
            raise
        location = None
    loaded = load_model(model, pick_device(device))
    read_fingerprints(loaded)
    with (
        scratch_copy(location) as database,
        build_service(COMMAND_SETTINGS, loaded, database) as service,
    ):
        tenants, notices = service.tenants.all(), service.runtime.notices()
        if not service.runtime.runs_finitely(service.tenants.get(DEFAULT_TENANT).plan.mix):
            raise InvalidModel(f"The outputs of {model} are not finite. Train it again.")

    manifest = loaded.manifest
    images = "are kept" if manifest.held_out else "are not kept, so new mixes get no exact table"
    lines = [
        f"{model} is whole: base {loaded.digest[:12]} on {manifest.backbone.name}.",
        f"Labels: {some(manifest.labels, 20)}",
        f"Tables: {len(loaded.tables)}. Calibration images {images}.",
        f"Tenants of {name_of(location)}:"
        if location
        else "There is no database here. A new one would have:",
        *(f"  {tenant.name}: {describe_tenant(tenant)}" for tenant in tenants),
        *notices,
    ]
    print(printable("\n".join(lines)))
    if any(tenant.plan.threshold is None or tenant.is_broken for tenant in tenants):
        raise typer.Exit(1)
