"""Calibration sets: the tables in force, on the model's images or on a tenant's own."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal
from weakref import WeakValueDictionary

import numpy as np

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.held_out_file import open_held_out, parse_index
from trustlora.datasets.views import ViewFile
from trustlora.decision.table import Table, shared_scores
from trustlora.errors import InvalidModel, Unavailable
from trustlora.model.folder import Model
from trustlora.model.table_file import parse_table, serialise_table
from trustlora.store.calibrations import CalibrationStore
from trustlora.store.database import Database

Owner = Literal["model", "tenant"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CalibrationImages:
    """Held-out images from which more tables can be made, and the store that those go to."""

    name: str
    open: Callable[[], AbstractContextManager[HeldOut]]
    store: CalibrationStore


class CalibrationSet:
    """The tables of one set of held-out images, by mix."""

    def __init__(
        self, owner: Owner, fallbacks: Mapping[str, Table], images: CalibrationImages | None = None
    ) -> None:
        self.owner = owner
        self.fallbacks = fallbacks
        """By mix. A mix with no table of its own borrows the nearest of these."""
        self.scores = shared_scores(fallbacks.values())
        """Every table that this set hands out has these."""
        self.images = images
        self.failed: set[str] = set()
        """Mixes whose table could not be made."""
        self._stored = set(images.store.mixes(images.name)) if images else set()
        # A table stays in memory only while some plan uses it.
        self._loaded: WeakValueDictionary[str, Table] = WeakValueDictionary()
        self._unstored: dict[str, Table] = {}
        self._damaged: set[str] = set()

    def table(self, mix: str) -> Table | None:
        table = self.fallbacks.get(mix) or self._unstored.get(mix) or self._loaded.get(mix)
        if table is None and self.images and mix in self._stored:
            try:
                stored = parse_table(self.images.store.table(self.images.name, mix))
                if missing := set(self.scores) - stored.scores.keys():
                    raise ValueError(f"it was made before the {min(missing)} score was added")
                table = self._loaded[mix] = stored
            except Unavailable:
                pass  # The mix borrows a table until the database is back.
            except Exception as error:  # It can be made again, so a request need not fail.
                _log.warning("The stored table of the mix %s cannot be read: %s", mix, error)
                self._stored.discard(mix)
                self._damaged.add(mix)
        return table

    def can_make(self, mix: str) -> bool:
        return self.images is not None and mix not in self.failed

    def add(self, table: Table) -> None:
        assert self.images is not None
        try:
            content, is_damaged = serialise_table(table), table.mix in self._damaged
            self.images.store.add_table(self.images.name, table.mix, content, replace=is_damaged)
            self._damaged.discard(table.mix)
            self._stored.add(table.mix)
        except Unavailable:
            self._unstored[table.mix] = table

    def follow(self) -> set[str]:
        """Notes the tables that another replica has stored, and returns their mixes."""
        assert self.images is not None
        new = set(self.images.store.mixes(self.images.name)) - self._stored
        self._stored |= new
        for mix in new:
            self._unstored.pop(mix, None)
        return new


class CalibrationSets:
    """One model's calibration sets: its own, and those that tenants have of their own images."""

    def __init__(self, model: Model, database: Database) -> None:
        self.store = store = CalibrationStore(database, model.digest)
        self._view_size = model.manifest.preprocessing.view_size
        self._held_out, images = None, None
        if kept := model.manifest.held_out:
            # Opened now, so that the folder can be calibrated again while it is being served.
            held_out = open_held_out(model.folder / kept.path, self._view_size, kept.digest)
            self._held_out = held_out
            images = CalibrationImages(kept.digest, lambda: nullcontext(held_out), store)
        self.of_model = CalibrationSet("model", model.tables, images)
        self._of_tenants = {n: self._load(n, own) for n, own in store.tenants_sets().items()}

    def of(self, tenant: str) -> CalibrationSet:
        return self._of_tenants.get(tenant, self.of_model)

    def follow(self, tenant: str) -> None:
        """Takes up the tenant's stored images."""
        if not (images := self.store.tenants_sets().get(tenant)):
            self.forget(tenant)
        elif not self.on_images(images):
            self._of_tenants[tenant] = self._load(tenant, images)

    def on_images(self, name: str) -> CalibrationSet | None:
        sets = self.of_model, *self._of_tenants.values()
        return next((own for own in sets if own.images and own.images.name == name), None)

    def forget(self, tenant: str) -> None:
        self._of_tenants.pop(tenant, None)

    def close(self) -> None:
        if self._held_out:
            self._held_out.known.file.close()

    def _load(self, tenant: str, name: str) -> CalibrationSet:
        mixes = [mix for mix, is_fallback in self.store.mixes(name).items() if is_fallback]
        contents = {mix: self.store.table(name, mix) for mix in sorted(mixes)}
        try:
            tables = {mix: parse_table(content) for mix, content in contents.items()}
        except Exception as error:
            raise InvalidModel(
                f"The stored calibration of the tenant {tenant} is damaged ({error}). "
                "Run `trustlora calibrate --tenant` again."
            ) from error
        return CalibrationSet(
            "tenant", tables, CalibrationImages(name, partial(self._open, name), self.store)
        )

    @contextmanager
    def _open(self, name: str) -> Iterator[HeldOut]:
        with closing(ViewFile.temporary(self._view_size)) as file:
            for pixels in self.store.views(name):
                file.append(np.frombuffer(pixels, np.uint8))
            yield parse_index(self.store.image_index(name), file)
