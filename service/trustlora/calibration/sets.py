"""Calibration sets: the tables in force, on the model's images or on a tenant's own."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.held_out_file import parse_index
from trustlora.calibration.provenance import is_sealed, seal
from trustlora.calibration.spot_check import SpotCheck
from trustlora.datasets.views import ViewFile
from trustlora.decision.table import Table, shared_scores
from trustlora.errors import InvalidModel, Unavailable
from trustlora.model.folder import ModelInfo
from trustlora.model.table_file import parse_table, serialise_table
from trustlora.store.calibrations import CalibrationStore, content_digest
from trustlora.store.database import Database

Owner = Literal["model", "tenant"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CalibrationImages:
    """Held-out images from which more tables can be made, and the store that those go to."""

    name: str
    open: Callable[[], AbstractContextManager[HeldOut]]
    store: CalibrationStore
    spot_check: SpotCheck | None = None
    """Without one, nothing that is stored without a seal is used."""


class CalibrationSet:
    """The tables of one set of held-out images, by mix.

    A twin in int8 that was made in the background is filed as one more mix, named `Table.int8_key`.
    """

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
        self._stored = images.store.background_mixes(images.name) if images else set()
        # A table stays in memory only while some plan uses it.
        self._loaded: WeakValueDictionary[str, Table] = WeakValueDictionary()
        self._unstored: dict[str, Table] = {}
        self._with_twins: WeakKeyDictionary[Table, Table] = WeakKeyDictionary()
        # By mix, the digest of a stored table that is not used, and that a new one may replace.
        self._rejected: dict[str, bytes] = {}
        self._unchecked: dict[str, bytes] = {}

    def table(self, mix: str) -> Table | None:
        """A mix's own table. One that is damaged, or was made from other inputs, counts as none."""
        table = self.fallbacks.get(mix) or self._unstored.get(mix) or self._loaded.get(mix)
        if table is None and self.images and mix in self._stored:
            with suppress(Unavailable):  # The mix borrows a table until the database is back.
                table = self._read(self.images, mix)
        return table

    def int8_table(self, table: Table) -> Table | None:
        """The twin in int8 of one of its tables, if that has been made."""
        if not table.int8 and (both := self.table(table.int8_key)):
            self._with_twins[table] = both  # It stays in memory for as long as the table does.
            return both.int8
        return table.int8

    def can_make(self, mix: str) -> bool:
        return self.images is not None and mix not in self.failed

    def add(self, table: Table) -> bool:
        """Stores a table that was just made. Returns whether it is the one that the store keeps.

        It is not where another replica's came first, or where the database is down.
        """
        assert self.images is not None
        name, mix = self.images.name, stored_as(table)
        content = seal(serialise_table(table), name, mix)
        unused = self._unchecked.get(mix) or self._rejected.get(mix)
        try:
            is_first = self.images.store.add_table(name, mix, content, instead_of=unused)
        except Unavailable:
            self._unstored[mix] = table
            return False
        self._rejected.pop(mix, None)
        self._unchecked.pop(mix, None)
        self._stored.add(mix)
        return is_first

    def stored_mixes(self) -> set[str]:
        """The mixes whose tables `prune` can delete, as the database has them now."""
        return self.images.store.background_mixes(self.images.name) if self.images else set()

    def prune(self, mixes: Iterable[str]) -> None:
        """Deletes these mixes' stored tables and TRUST references, other than fallbacks'."""
        if self.images and (mixes := set(mixes) - self.fallbacks.keys()):
            self.images.store.delete_tables(self.images.name, mixes)
            for mix in mixes:
                self._forget(mix)

    def follow(self) -> set[str]:
        """Notes the tables that another replica has stored or deleted, and returns their mixes."""
        known = self._stored.copy()  # First, or one that is added meanwhile would seem deleted.
        present = self.stored_mixes()
        self._stored |= present - known
        for mix in present - known:
            self._unstored.pop(mix, None)
        for mix in known - present:
            self._forget(mix)
        return present ^ known

    def _forget(self, mix: str) -> None:
        self._stored.discard(mix)
        for by_mix in (self._loaded, self._unstored, self._rejected, self._unchecked):
            by_mix.pop(mix, None)

    def _read(self, images: CalibrationImages, mix: str) -> Table | None:
        if (content := images.store.find_table(images.name, mix)) is None:
            self._forget(mix)
            return None
        if (digest := content_digest(content)) != self._rejected.get(mix):
            self._unchecked.pop(mix, None)
            try:
                table = parse_table(content)
                if missing := set(self.scores) - table.scores.keys():
                    raise ValueError(f"it was made before the {min(missing)} score was added")
                if stored_as(table) != mix:
                    raise ValueError("it is another mix's")
                if is_sealed(content, images.name, mix) or _check_and_seal(images, table, content):
                    return self._loaded.setdefault(mix, table)
                self._unchecked[mix] = digest
                return None
            except Unavailable:
                raise
            except Exception as error:  # It can be made again, so a request need not fail.
                _log.warning("The stored table of the mix %s is not used: %s", mix, error)
        self._rejected[mix] = digest
        self._stored.discard(mix)  # So that `follow` tells of another replica's new one.
        return None


def stored_as(table: Table) -> str:
    """The name of a table that was made in the background."""
    return table.int8_key if table.int8 else table.mix


def _check_and_seal(images: CalibrationImages, table: Table, content: bytes) -> bool:
    """Seals a stored table that passes the spot check. Returns False if that cannot be run."""
    if not (images.spot_check and (mix := images.spot_check.mix_of(table))):
        return False
    with images.open() as held_out:
        images.spot_check.check_table(table, mix, held_out)
    with suppress(Unavailable):  # It is then checked again at its next read.
        images.store.rewrite_table(images.name, mix.id, content, seal(content, images.name, mix.id))
    return True


class CalibrationSets:
    """One model's calibration sets: its own, and those that tenants have of their own images."""

    def __init__(
        self,
        model: ModelInfo,
        held_out: HeldOut | None,
        database: Database,
        spot_check: SpotCheck | None = None,
    ) -> None:
        """`held_out` is the model's own images, which `close` closes."""
        self.store = store = CalibrationStore(database, model.digest)
        self._spot_check = spot_check
        self._view_size = model.manifest.preprocessing.view_size
        self._held_out, images = held_out, None
        if held_out and (kept := model.manifest.held_out):
            images = CalibrationImages(
                kept.digest, lambda: nullcontext(held_out), store, spot_check
            )
        self.of_model = CalibrationSet("model", model.tables, images)
        self._of_tenants = {n: self._load(n, own) for n, own in store.tenants_sets().items()}

    def __contains__(self, source: CalibrationSet) -> bool:
        return source is self.of_model or source in self._of_tenants.copy().values()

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
        opening = partial(open_stored_images, self.store, name, self._view_size)
        images = CalibrationImages(name, opening, self.store, self._spot_check)
        return CalibrationSet("tenant", tables, images)


@contextmanager
def open_stored_images(store: CalibrationStore, name: str, view_size: int) -> Iterator[HeldOut]:
    """A tenant's own images, copied from the database to a temporary file."""
    with closing(ViewFile.temporary(view_size)) as file:
        for pixels in store.views(name):
            file.append(np.frombuffer(pixels, np.uint8))
        yield parse_index(store.image_index(name), file)
