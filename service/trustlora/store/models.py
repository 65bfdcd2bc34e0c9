"""Stores models: their versions, which one is live, and their history."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal, Self

from sqlalchemy import Row, delete, func, insert, select, update

from trustlora.store.changes import announce
from trustlora.store.database import Database, upsert
from trustlora.store.model_files import Listing
from trustlora.store.tables import adapter_versions, models
from trustlora.store.tables import model_events as events
from trustlora.store.tables import model_versions as versions


@dataclass(frozen=True, kw_only=True)
class VersionRecord:
    """One immutable version of a model."""

    model: str
    number: int
    created_at: datetime
    content: str
    """A digest of all its files."""
    size: int
    base: str
    trunk: str
    adapter_set: str
    """Names the uploaded adapters that it serves. A model's versions on one trunk share them."""
    label_set: str
    """Names its labels in a prediction's id."""
    labels: list[str]
    backbone: str
    files: Listing | None
    """None once it is deleted."""

    def __str__(self) -> str:
        return f"version {self.number} of the model {self.model}"


@dataclass(frozen=True)
class ModelRecord:
    """A model, with the versions that have not been deleted."""

    name: str
    live: int
    earlier: list[int] = field(default_factory=list)
    """The versions that were live before, in order. A rollback takes the last."""
    is_promoted: bool = False
    """Whether a promotion or a rollback chose the live version, and not `--model`."""
    versions: Mapping[int, VersionRecord] = field(default_factory=dict)

    def with_live(self, number: int, *, is_promoted: bool) -> Self:
        earlier = self.earlier if number == self.live else [*self.earlier, self.live]
        return replace(self, live=number, earlier=earlier, is_promoted=is_promoted)

    def rolled_back(self) -> Self | None:
        """With the last earlier version that still exists live again, if there is one."""
        earlier = [number for number in self.earlier if number in self.versions]
        while earlier:
            if (number := earlier.pop()) != self.live:
                return replace(self, live=number, earlier=earlier, is_promoted=True)
        return None


@dataclass(frozen=True)
class ModelEvent:
    """An entry of a model's history. `hurt` names the tenants that lost by it."""

    action: Literal["start", "upload", "improve", "promote", "rollback", "delete"]
    version: int
    cause: str
    key: str | None = None
    forced: bool = False
    hurt: list[str] = field(default_factory=list)
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))


class ModelStore:
    """The models in the database. Each write also adds to the model's history."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.transaction = database.transaction

    def read(self, name: str | None = None) -> tuple[list[ModelRecord], list[VersionRecord]]:
        """One model or all, and every version that they have had, from the oldest on."""
        of_models, of_versions = select(models), select(versions).order_by(versions.c.number)
        if name is not None:
            of_models, of_versions = (
                of_models.filter_by(name=name),
                of_versions.filter_by(model=name),
            )
        with self._database.reading() as connection:
            rows = connection.execute(of_models).all()
            ever = [VersionRecord(**_fields(row)) for row in connection.execute(of_versions)]
        kept: dict[str, dict[int, VersionRecord]] = {row.name: {} for row in rows}
        for version in ever:
            if version.files is not None:
                kept[version.model][version.number] = version
        return [ModelRecord(**row._asdict(), versions=kept[row.name]) for row in rows], ever

    def add_version(self, version: VersionRecord, model: ModelRecord, event: ModelEvent) -> None:
        with self._database.transaction() as connection:
            connection.execute(insert(versions), asdict(version))
            self.write(model, event)

    def write(self, model: ModelRecord, event: ModelEvent) -> None:
        row = {column.name: getattr(model, column.name) for column in models.c}
        with self._database.transaction() as connection:
            upsert(connection, models, [row])
            last = connection.scalar(select(func.max(events.c.number)).filter_by(model=model.name))
            place = {"model": model.name, "number": (last or 0) + 1}
            connection.execute(insert(events), place | asdict(event))
            announce(connection, "model", [model.name])

    def delete_version(self, model: ModelRecord, event: ModelEvent) -> None:
        chosen = update(versions).filter_by(model=model.name, number=event.version)
        with self._database.transaction() as connection:
            connection.execute(chosen.values(files=None))
            self.write(model, event)

    def delete(self, name: str, adapter_sets: Collection[str]) -> None:
        with self._database.transaction() as connection:
            connection.execute(update(versions).filter_by(model=name).values(files=None))
            connection.execute(delete(models).filter_by(name=name))
            connection.execute(delete(events).filter_by(model=name))
            uploads = delete(adapter_versions).where(adapter_versions.c.base.in_(adapter_sets))
            connection.execute(uploads)
            announce(connection, "model", [name])

    def history(self, name: str) -> list[ModelEvent]:
        columns = [column for column in events.c if not column.primary_key]
        query = select(*columns).filter_by(model=name).order_by(events.c.number)
        with self._database.reading() as connection:
            return [ModelEvent(**_fields(row)) for row in connection.execute(query)]


def _fields(row: Row[Any]) -> dict[str, Any]:
    # SQLite drops the zone, and PostgreSQL gives its own.
    time = row.created_at
    return row._asdict() | {"created_at": time if time.tzinfo else time.replace(tzinfo=UTC)}
