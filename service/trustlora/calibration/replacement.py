"""`trustlora calibrate`: new images, and so new tables, for a model folder or for one tenant."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.held_out_file import open_model_images, serialise_index, stored_views
from trustlora.calibration.saving import (
    new_subfolder,
    remove_abandoned,
    remove_calibration,
    save_calibration,
)
from trustlora.calibration.sets import open_stored_images
from trustlora.datasets.views import UNKNOWN, Examples
from trustlora.decision.table import Table
from trustlora.errors import InvalidInput, InvalidModel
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


@contextmanager
def earlier_images(model: Model, tenants: tuple[CalibrationStore, str] | None) -> Iterator[HeldOut]:
    """The images that `--add` adds to: the model's, or a tenant's own in its store."""
    if tenants is None:
        if not (held_out := open_model_images(model)):
            raise InvalidInput(f"{model.folder} keeps no images to add to. Leave out --add.")
        with closing(held_out.known.file):
            yield held_out
        return
    store, tenant = tenants
    if not (name := store.tenants_sets().get(tenant)):
        raise InvalidInput(f"{tenant} has no images of its own to add to. Leave out --add.")
    with open_stored_images(store, name, model.manifest.preprocessing.view_size) as held_out:
        yield held_out


def add_images(
    earlier: HeldOut, images: Examples, given: int, seed: int, say: Callable[[str], None]
) -> HeldOut:
    """The earlier set with those of the images that are new to it, of `given` in all."""
    if not len(new := earlier.apart(images)):
        raise InvalidInput("Every image is among the earlier ones, or is a near-copy of one.")
    if repeated := given - len(new):
        say(f"Skipped {repeated:,} images that repeat earlier ones, or share their group.")
    say(f"Adding {len(new):,} images to the earlier ones.")
    is_known = new.labels != UNKNOWN
    return earlier.joined(new.take(is_known), new.take(~is_known), seed)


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
