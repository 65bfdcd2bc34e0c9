"""What `--model DIR` does to the model `default`."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import NamedTuple

from trustlora.model.archive import model_files
from trustlora.model.manifest import read_manifest
from trustlora.registry.engines import LoadedModel
from trustlora.registry.versions import ModelRegistry
from trustlora.settings import DEFAULT_MODEL
from trustlora.store.model_files import Files, Listing, list_chunks, size_of
from trustlora.store.models import ModelEvent, ModelRecord, VersionRecord

_log = logging.getLogger(__name__)


class StandIn(NamedTuple):
    """Has the folder serve every tenant, without being stored. It is for commands."""

    model: str = DEFAULT_MODEL
    """The model whose uploaded adapters it gets."""
    with_images: bool = True


def adopt_folder(
    registry: ModelRegistry, folder: Path, writing: Callable[[], AbstractContextManager[None]]
) -> None:
    """Makes a folder the live version of `default`, unless a promotion or a rollback stands.

    One stands against every folder whose content the database has seen.
    """
    with ExitStack() as on_failure:
        loaded = registry.pool.load(folder, read_manifest(folder))
        on_failure.callback(loaded.close)
        listing = list_chunks(files := model_files(folder))
        registry.files.write(files, listing)
        with writing():
            registry.catalog.follow(DEFAULT_MODEL)  # Another replica may have started meanwhile.
            version = _make_live(registry, loaded, files, listing)
            registry.catalog.follow(DEFAULT_MODEL)
        on_failure.pop_all()
    registry.folder = registry.add(version, loaded)
    if (live := registry.catalog.model(DEFAULT_MODEL).live) != version.number:
        _log.warning(
            "Version %d of default stays live, since it was chosen after %s became version %d.",
            *(live, folder, version.number),
        )


def stand_in(registry: ModelRegistry, folder: Path, how: StandIn) -> None:
    manifest = read_manifest(folder)
    if not how.with_images:
        manifest = manifest.model_copy(update={"held_out": None})
    loaded = registry.pool.load(folder, manifest)
    version = registry.catalog.version_like(loaded.info, how.model)
    registry.folder, registry.is_folder_alone = registry.add(version, loaded), True


def _make_live(
    registry: ModelRegistry, loaded: LoadedModel, files: Files, listing: Listing
) -> VersionRecord:
    catalog, model = registry.catalog, registry.catalog.models.get(DEFAULT_MODEL)
    seen = catalog.with_content(DEFAULT_MODEL, listing)
    if model and seen and (model.is_promoted or seen.number == model.live):
        return seen
    new = catalog.next_version(DEFAULT_MODEL, loaded.info, listing, size_of(files))
    version = seen if seen and seen.files else new
    event = ModelEvent("start", version.number, "A service started with it as its --model.")
    model = model or ModelRecord(DEFAULT_MODEL, version.number)
    model = model.with_live(version.number, is_promoted=False)
    if version is new:
        registry.store_version(version, files, model, event)
    else:
        catalog.store.write(model, event)
    return version
