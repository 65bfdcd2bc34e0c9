"""The sets of calibration images in force: the model's, and any that tenants have of their own."""

import logging
import time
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
from trustlora.decision.audited import AuditedLabels
from trustlora.decision.table import Table, shared_scores
from trustlora.errors import InvalidModel, Unavailable
from trustlora.feedback.recalibration_store import RecalibrationStore
from trustlora.model.folder import Model
from trustlora.model.table_file import parse_table, serialise_table
from trustlora.store.calibrations import CalibrationStore
from trustlora.store.database import Database

Owner = Literal["model", "tenant"]

_SECONDS_AFTER_OUTAGE = 10

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CalibrationImages:
    """What it takes to make more tables, and where they go."""

    name: str
    open: Callable[[], AbstractContextManager[HeldOut]]
    store: CalibrationStore


class CalibrationSet:
    """The tables of one set of images."""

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
        self._next_read = 0.0

    def table(self, mix: str) -> Table | None:
        table = self.fallbacks.get(mix) or self._unstored.get(mix) or self._loaded.get(mix)
        is_readable = mix in self._stored and time.monotonic() >= self._next_read
        if table is None and self.images and is_readable:
            try:
                stored = parse_table(self.images.store.table(self.images.name, mix))
                if missing := set(self.scores) - stored.scores.keys():
                    raise ValueError(f"it was made before the {min(missing)} score was added")
                table = self._loaded[mix] = stored
            except Unavailable:
                self._next_read = time.monotonic() + _SECONDS_AFTER_OUTAGE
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
        """The mixes whose tables another replica has stored."""
        assert self.images is not None
        new = set(self.images.store.mixes(self.images.name)) - self._stored
        self._stored |= new
        for mix in new:
            self._unstored.pop(mix, None)
        return new


class CalibrationSets:
    def __init__(self, model: Model, database: Database) -> None:
        self._store = store = CalibrationStore(database, model.digest)
        self._recalibrations = RecalibrationStore(database, model.digest)
        self._view_size = model.manifest.preprocessing.view_size
        self._held_out, images = None, None
        if kept := model.manifest.held_out:
            # Opened now, so that the folder can be calibrated again while it is being served.
            held_out = open_held_out(model.folder / kept.path, self._view_size, kept.digest)
            self._held_out = held_out
            images = CalibrationImages(kept.digest, lambda: nullcontext(held_out), store)
        self.of_model = CalibrationSet("model", model.tables, images)
        self._of_tenants = {n: self._load(n, own) for n, own in store.tenants_sets().items()}
        self.audited: dict[str, AuditedLabels] = self._recalibrations.all()
        """By tenant: the labels of its last recalibration."""

    def of(self, tenant: str) -> CalibrationSet:
        return self._of_tenants.get(tenant, self.of_model)

    def follow(self, tenant: str) -> bool:
        """Takes up its stored images and recalibration. True if either is news."""
        before = self._of_tenants.get(tenant), self.audited.get(tenant)
        own, images = before[0], self._store.tenants_sets().get(tenant)
        if images != (own and own.images and own.images.name):
            own = self._load(tenant, images) if images else None
        audited = self._recalibrations.of(tenant, before[1])
        if (own, audited) == before:
            return False
        self.forget(tenant)
        if own:
            self._of_tenants[tenant] = own
        if audited:
            self.audited[tenant] = audited
        return True

    def follow_tables(self, images: str) -> set[str]:
        for calibration in (self.of_model, *self._of_tenants.values()):
            if calibration.images and calibration.images.name == images:
                return calibration.follow()
        return set()

    def take_from(self, tenant: str) -> None:
        self._store.take_from_tenant(tenant)
        self.forget(tenant)

    def forget(self, tenant: str) -> None:
        self._of_tenants.pop(tenant, None)
        self.audited.pop(tenant, None)

    def close(self) -> None:
        if self._held_out:
            self._held_out.known.file.close()

    def _load(self, tenant: str, name: str) -> CalibrationSet:
        mixes = [mix for mix, is_fallback in self._store.mixes(name).items() if is_fallback]
        contents = {mix: self._store.table(name, mix) for mix in sorted(mixes)}
        try:
            tables = {mix: parse_table(content) for mix, content in contents.items()}
        except Exception as error:
            raise InvalidModel(
                f"The stored calibration of the tenant {tenant} is damaged ({error}). "
                "Run `trustlora calibrate --tenant` again."
            ) from error
        return CalibrationSet(
            "tenant", tables, CalibrationImages(name, partial(self._open, name), self._store)
        )

    @contextmanager
    def _open(self, name: str) -> Iterator[HeldOut]:
        with closing(ViewFile.temporary(self._view_size)) as file:
            for pixels in self._store.views(name):
                file.append(np.frombuffer(pixels, np.uint8))
            yield parse_index(self._store.image_index(name), file)
