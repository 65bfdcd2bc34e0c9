"""`trustlora calibrate`: new images, and so new tables, for a model folder or for one tenant."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.held_out_file import serialise_index, stored_views
from trustlora.calibration.saving import (
    new_subfolder,
    remove_abandoned,
    remove_calibration,
    save_calibration,
)
from trustlora.decision.table import Table
from trustlora.errors import InvalidModel
from trustlora.model.fingerprints import Fingerprints
from trustlora.model.folder import Model
from trustlora.model.manifest import (
    MANIFEST_FILE,
    PREVIOUS_MANIFEST_FILE,
    read_manifest,
    write_manifest,
)
from trustlora.model.table_file import serialise_table
from trustlora.store.calibrations import CalibrationStore


def replace_in_folder(
    model: Model, tables: Mapping[str, Table], images: HeldOut | None, fingerprints: Fingerprints
) -> Model:
    """Gives a model folder a new calibration, and returns the model with it.

    The folder is a whole model at every moment, and keeps the calibration before this one.
    """
    folder, under = model.folder, new_subfolder()
    try:
        manifest = save_calibration(folder, model.manifest, tables, images, fingerprints, under)
    except BaseException:
        shutil.rmtree(folder / under, ignore_errors=True)
        raise
    with suppress(InvalidModel):
        remove_calibration(folder, read_manifest(folder, PREVIOUS_MANIFEST_FILE), model.manifest)
    shutil.copyfile(folder / MANIFEST_FILE, folder / PREVIOUS_MANIFEST_FILE)
    write_manifest(folder, manifest)
    remove_abandoned(folder, manifest, model.manifest)
    return replace(model, manifest=manifest, tables={t.mix: t for t in tables.values()})


def give_to_tenant(
    store: CalibrationStore,
    tenant: str,
    held_out: HeldOut,
    fallbacks: Mapping[str, Table],
    others: Mapping[str, Table],
) -> None:
    """Stores images and their tables in the database, as one tenant's own calibration."""

    def by_mix(tables: Mapping[str, Table]) -> dict[str, bytes]:
        return {table.mix: serialise_table(table) for table in tables.values()}

    pixels = (view.tobytes() for view in stored_views(held_out))
    store.give_tenant(tenant, serialise_index(held_out), pixels, by_mix(fallbacks), by_mix(others))
