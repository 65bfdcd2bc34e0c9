"""`trustlora calibrate`."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from trustlora.cli.options import (
    AlphaStep,
    DatabaseUrl,
    DeviceOption,
    ModelFolder,
    NoImages,
    Seed,
    StateDir,
    Unknown,
    UnknownClass,
    existing_database,
    option,
    optional_database,
)
from trustlora.cli.output import progress_bars, say
from trustlora.errors import Conflict, InvalidInput, InvalidModel, NotFound
from trustlora.settings import COMMAND_SETTINGS, DEFAULT_MODEL, Device

if TYPE_CHECKING:
    from trustlora.app import Service
    from trustlora.decision.table import Table
    from trustlora.model.folder import Model
    from trustlora.store.location import Location


def calibrate(
    model: ModelFolder,
    data: Annotated[
        Path | None, option("data", "Labelled images that the model never trained on.")
    ] = None,
    unknown: Unknown = None,
    unknown_class: UnknownClass = None,
    add: Annotated[bool, option("add", "Keep the earlier images, the unknown ones too.")] = False,
    tenant: Annotated[
        str | None, option("tenant", "For this tenant alone, in the service's database.")
    ] = None,
    state_dir: StateDir = None,
    database_url: DatabaseUrl = None,
    alpha_step: AlphaStep = 0.25,
    no_images: NoImages = False,
    dry_run: Annotated[bool, option("dry-run", "Show the impact, and change nothing.")] = False,
    wait: Annotated[
        Literal["certified"] | None,
        option("wait", "Change nothing, and exit with 1, unless the new tables certify."),
    ] = None,
    seed: Seed = 0,
    device: DeviceOption = "auto",
) -> None:
    """Set a model's thresholds, or one tenant's, from new images. No weight changes."""
    import numpy as np

    from trustlora.app import build_service
    from trustlora.calibration.held_out import HeldOut
    from trustlora.calibration.new_images import list_new_images, read_new_images
    from trustlora.calibration.offline import OfflineRunner
    from trustlora.calibration.replacement import (
        add_images,
        earlier_images,
        give_to_tenant,
        replace_in_folder,
    )
    from trustlora.calibration.summary import describe_held_out
    from trustlora.calibration.tables import BASE_ALONE, dial_mixes, standard_mixes
    from trustlora.cli.banner import describe_defaults
    from trustlora.datasets.reader import Reader
    from trustlora.datasets.views import ViewFile
    from trustlora.model.fingerprints import read_fingerprints
    from trustlora.model.folder import load_model
    from trustlora.model.manifest import MANIFEST_FILE, PREVIOUS_MANIFEST_FILE, read_manifest
    from trustlora.model.network import pick_device
    from trustlora.registry.adapters import AdapterRegistry
    from trustlora.registry.catalog import Catalog
    from trustlora.registry.startup import StandIn
    from trustlora.store.calibrations import CalibrationStore
    from trustlora.store.copies import scratch_copy
    from trustlora.store.location import name_of
    from trustlora.store.opening import open_database
    from trustlora.store.tenants import TenantStore
    from trustlora.tenants.plan import Planner
    from trustlora.tenants.stored_policies import policy_at_start

    _check_options(model, tenant, alpha_step, no_images)
    if data is None and not (add and unknown):
        raise InvalidInput("--data is missing. Only --add with --unknown can do without it.")
    manifest = read_manifest(model)
    listed = list_new_images(manifest, data, unknown, unknown_class or [], "val", say)
    loaded = load_model(model, pick_device(device))
    with ExitStack() as stack:
        if tenant is not None:
            location = existing_database(state_dir, database_url)
            # Opening migrates, which a dry run must not do.
            opening = scratch_copy if dry_run else partial(open_database, exclusive=False)
            database = stack.enter_context(opening(location))
            planner = Planner(loaded)
            if not (policy := policy_at_start(TenantStore(database), tenant, planner.defaults)):
                raise NotFound(
                    f"{name_of(location)} has no tenant named {tenant!r}. Create it first."
                )
        views = stack.enter_context(closing(ViewFile.temporary(manifest.preprocessing.view_size)))
        progress = stack.enter_context(progress_bars())
        reader = Reader(manifest.preprocessing, views, progress, say)
        seen = read_fingerprints(loaded)
        known, strangers = read_new_images(listed, reader, seen.trained, "trained", say)
        if add:
            own = None if tenant is None else (CalibrationStore(database, loaded.digest), tenant)
            earlier = stack.enter_context(earlier_images(loaded, own))
            fresh = reader.without(
                known + strangers, seen.calibrated if own is None else seen.trained
            )
            held_out = add_images(earlier, fresh, len(known) + len(strangers), seed, say)
        else:
            held_out = HeldOut.arrange(known, strangers, seed, real=True)
        say(describe_held_out(held_out, manifest.labels, manifest.defaults))

        runner = OfflineRunner(loaded.network, progress)
        mixes = (standard_mixes if tenant is None else dial_mixes)(alpha_step)
        mixes = mixes if loaded.adapters else BASE_ALONE
        # A TRUST reference takes several times as long as a table. A dry run would throw it away,
        # and a quick model goes on making its own at first use.
        has_deferred = manifest.held_out is not None and not any(
            table.trust for table in loaded.tables.values()
        )
        make = partial(runner.tables, loaded, defers_trust=dry_run or has_deferred)
        tables = make(loaded.adapters, mixes, held_out, keeps_images=dry_run or not no_images)
        if tenant is None:
            trial = replace(loaded, tables={table.mix: table for table in tables.values()})
            say(f"Before: {describe_defaults(loaded).splitlines()[0]}")
            say(describe_defaults(trial))
            had_unknowns = any(table.real_unknowns for table in loaded.tables.values())
            if had_unknowns and not held_out.real_unknowns:
                say(
                    "Warning: this drops the earlier unknown-class images, without which traffic "
                    "that has some cannot be certified. --add keeps them."
                )
            if dry_run and (found := optional_database(state_dir, database_url)):
                _show_impact(trial, found, device)
            if wait:
                _check_defaults(trial)
            if dry_run:
                return say("Nothing changed, since this is a dry run.")
            used = reader.fingerprints(known + strangers)
            seen = replace(seen, calibrated=np.union1d(seen.calibrated, used) if add else used)
            replace_in_folder(loaded, tables, None if no_images else held_out, seen)
            return say(
                "A running service takes this up when it is started again, or through `trustlora "
                f"push`. To go back, rename {PREVIOUS_MANIFEST_FILE} to {MANIFEST_FILE}."
            )
        assert policy is not None
        catalog = Catalog(database)
        adapter_set = catalog.version_like(loaded, policy.model).adapter_set
        adapters = AdapterRegistry(loaded, database, adapter_set).active
        if catalog.has(policy.model, policy.version):
            serving = catalog.version(policy.model, policy.version)
            if serving.base != loaded.digest:
                say(f"Note: the {serving} serves {tenant}. What follows holds once {model} does.")
        plan = planner.plan(policy, adapters)
        is_covered = any(table.mix == plan.mix.id for table in tables.values())
        present = {} if is_covered else {"its present mix": plan.coefficients}
        others = make(adapters, present, held_out)
        store = partial(
            give_to_tenant,
            CalibrationStore(database, loaded.digest),
            tenant,
            held_out,
            tables,
            others,
        )
        settings = COMMAND_SETTINGS.model_copy(update={"model": model, "device": device})
        opening_service = partial(build_service, settings, database, StandIn(policy.model))
        _give(opening_service, tenant, [*tables.values(), *others.values()], store, dry_run, wait)


def _show_impact(trial: "Model", location: "Location", device: Device) -> None:
    """Says what a folder's new tables would do to the tenants that use its present ones."""
    from trustlora.app import build_service
    from trustlora.cli.banner import describe_tenant
    from trustlora.registry.startup import StandIn
    from trustlora.store.copies import scratch_copy
    from trustlora.tenants.plan import Planner

    settings = COMMAND_SETTINGS.model_copy(update={"model": trial.folder, "device": device})
    with (
        scratch_copy(location) as database,
        build_service(settings, database, StandIn()) as service,
    ):
        planner = Planner(trial)
        for tenant in service.tenants.all():
            plan = tenant.plan
            if (plan.policy.model, plan.policy.version) != (DEFAULT_MODEL, None):
                continue
            if plan.calibrated_on == "tenant":
                say(f"{tenant.name} keeps its own images.")
                continue
            after = planner.plan(plan.policy, tenant.runtime.adapters.active, None, tenant.basis[1])
            say(f"Before, {tenant.name}: {describe_tenant(tenant)}")
            # New calibration images end no alarm, so the tenant keeps its evidence.
            say(f"{tenant.name}: {describe_tenant(replace(tenant, plan=after))}")


def _check_defaults(model: "Model") -> None:
    from trustlora.tenants.plan import Planner

    planner = Planner(model)
    if (plan := planner.plan(planner.defaults, model.adapters)).calibration != "certified":
        raise Conflict(
            f"Nothing changed, since the default policy would not be certified. "
            f"{plan.why_not_certified} Add images, or leave out --wait."
        )


def _give(
    opening_service: Callable[[], AbstractContextManager["Service"]],
    name: str,
    tables: list["Table"],
    store: Callable[[], None],
    dry_run: bool,
    wait: str | None,
) -> None:
    """Shows what the tables do to a tenant, and unless something forbids it, stores them."""
    from trustlora.calibration.sets import CalibrationSet
    from trustlora.cli.banner import describe_tenant
    from trustlora.tenants.impact import WriteContext

    own = CalibrationSet("tenant", {table.mix: table for table in tables})
    writer = WriteContext(dry_run=dry_run, must_certify=wait is not None)
    with ExitStack() as stack:
        try:
            service = stack.enter_context(opening_service())
        except InvalidModel:  # This command is the cure, so it must not be stopped.
            if dry_run or wait:
                raise
            store()
            return say(
                f"{name} has its new tables. Stored ones were damaged: run `trustlora check`."
            )
        before = service.tenants.get(name)
        say(f"Before, {name}: {describe_tenant(before)}")
        after, _ = service.editor.give_calibration(name, own, store, writer)
    say(f"{name}: {describe_tenant(after)}")
    if dry_run:
        say("Nothing changed, since this is a dry run.")
    elif after.plan.calibration != "certified" == before.plan.calibration:
        say(f"Warning: {name} has lost its certificate. --wait certified would have refused this.")


def _check_options(model: Path, tenant: str | None, alpha_step: float, no_images: bool) -> None:
    if not 0.01 <= alpha_step <= 1:
        raise InvalidInput("--alpha-step must be from 0.01 to 1.")
    if tenant is not None and no_images:
        raise InvalidInput("--no-images cannot go with --tenant, whose new mixes need the images.")
    if tenant is None and model.is_dir() and not os.access(model, os.W_OK):
        raise InvalidInput(f"{model} cannot be written to. Calibrate a copy of it.")
