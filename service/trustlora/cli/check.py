"""`trustlora check`."""

import typer

from trustlora.cli.options import (
    DatabaseUrl,
    DeviceOption,
    ModelFolder,
    StateDir,
    optional_database,
)
from trustlora.cli.output import printable
from trustlora.errors import InvalidModel, some

_ENGINE_SETTINGS = {
    "backend",
    "precision",
    "decoder",
    "cuda_graphs",
    "max_batch_size",
    "cache_bytes",
}
_IN_FLOAT32 = "This was worked out in float32, and serving may take int8. Add --device cpu to see."


def check(
    model: ModelFolder,
    state_dir: StateDir = None,
    database_url: DatabaseUrl = None,
    device: DeviceOption = "auto",
) -> None:
    """Verify a model, and say what serving it would do to each tenant. Nothing is changed.

    With `--device cuda` or `--device cpu`, but not `auto`, it also tests each fast path there
    against float32, times it, and says which one serving uses.

    Exits with 1 if the model or a stored version is damaged, if a tenant would have every answer
    rejected, or if audited labels show a tenant's error budget broken.
    """
    from trustlora.app import build_service
    from trustlora.cli.banner import describe_tenant
    from trustlora.cli.paths import describe_paths
    from trustlora.settings import COMMAND_SETTINGS, DEFAULT_MODEL, Settings
    from trustlora.store.copies import scratch_copy
    from trustlora.store.location import name_of

    location = optional_database(state_dir, database_url)
    settings = COMMAND_SETTINGS.model_copy(update={"model": model, "device": device})
    asked, tests_paths = Settings().model_dump(include=_ENGINE_SETTINGS), device != "auto"
    if tests_paths or asked["precision"] == "int8":
        settings = settings.model_copy(update=asked)
    elif asked["decoder"] == "reduced":
        settings = settings.model_copy(update={"decoder": "reduced"})
    with scratch_copy(location) as database, build_service(settings, database) as service:
        tenants, notices = service.tenants.all(), service.models.notices()
        runtime, catalog = service.registry.folder, service.registry.catalog
        loaded = runtime.model
        planner = service.tenants.planner(runtime)
        if (
            not runtime.load()
            .result()
            .runs_finitely(planner.plan(planner.defaults, loaded.adapters).mix)
        ):
            raise InvalidModel(f"The outputs of {model} are not finite. Train it again.")
        paths_here = describe_paths(runtime) if tests_paths else []
        models = sorted(catalog.models.values(), key=lambda own: own.name)
        damage = [
            f"The {version} is damaged: {some(paths)}. Upload it again."
            for own in models
            for version in own.versions.values()
            if (paths := service.registry.files.damaged(version.files or {}))
        ]

    manifest, number = loaded.manifest, runtime.version.number
    images = "are kept" if manifest.held_out else "are not kept, so new mixes get no exact table"
    live = catalog.model(DEFAULT_MODEL).live
    outcome = "and live" if live == number else f"but version {live} was chosen, and stays live"
    lacks_int8 = settings.precision != asked["precision"] == "auto" and any(
        tenant.plan.path_caveat and tenant.plan.decider.audited for tenant in tenants
    )
    lines = [
        f"{model} is whole: base {loaded.digest[:12]} on {manifest.backbone.name}.",
        f"Labels: {some(manifest.labels, 20)}",
        f"Tables: {len(loaded.tables)}. Calibration images {images}.",
        f"Served, it is version {number} of default, {outcome}.",
        *(
            f"The model {own.name} has version {own.live} live, of {len(own.versions)} stored."
            for own in models
            if own.name != DEFAULT_MODEL
        ),
        f"Tenants of {name_of(location)}:"
        if location
        else "There is no database here. A new one would have:",
        *(f"  {tenant.name}: {describe_tenant(tenant)}" for tenant in tenants),
        *([_IN_FLOAT32] if lacks_int8 else []),
        *notices,
        *damage,
        *paths_here,
    ]
    print(printable("\n".join(lines)))
    if damage or any(tenant.plan.threshold is None or tenant.is_broken for tenant in tenants):
        raise typer.Exit(1)
