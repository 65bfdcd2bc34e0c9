"""Storage for every version of each uploaded adapter, bound to the network that it was sent to."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, and_, delete, insert, select, update

from trustlora.store.changes import announce
from trustlora.store.database import Database
from trustlora.store.tables import adapter_versions as versions


@dataclass(frozen=True)
class Version:
    """The record of one version of an adapter, without its files."""

    version: int
    digest: str
    previous: int | None
    """The version that it replaced, which is where a rollback goes."""
    created_at: datetime | None
    """When it was uploaded, or None for a model folder's own adapter."""


class AdapterStore:
    """The repository of one set of uploaded adapters, and which versions are active."""

    def __init__(self, database: Database, base: str) -> None:
        self._database = database
        self._base = base

    def active(self) -> dict[str, int]:
        """The active version of each adapter, by name."""
        query = select(versions.c.name, versions.c.version).where(
            versions.c.base == self._base, versions.c.active
        )
        with self._database.reading() as connection:
            return {row.name: row.version for row in connection.execute(query)}

    def outside(self, sets: Collection[str]) -> set[str]:
        """The names of the active adapters that belong to none of these sets."""
        query = select(versions.c.name).where(versions.c.base.not_in(sets), versions.c.active)
        with self._database.reading() as connection:
            return set(connection.scalars(query))

    def versions(self, name: str) -> list[Version]:
        columns = [versions.c[field.name] for field in fields(Version)]
        query = select(*columns).where(self._named(name)).order_by(versions.c.version)
        with self._database.reading() as connection:
            return [
                Version(row.version, row.digest, row.previous, row.created_at.replace(tzinfo=UTC))
                for row in connection.execute(query)
            ]

    def files(self, name: str, version: int) -> tuple[bytes, bytes]:
        """The contents of a version's config and weights files."""
        query = select(versions.c.config, versions.c.weights).where(
            self._named(name), versions.c.version == version
        )
        with self._database.reading() as connection:
            config, weights = connection.execute(query).one()
        return config, weights

    def add(self, name: str, version: Version, config: bytes, weights: bytes) -> None:
        row = {"base": self._base, "name": name, "config": config, "weights": weights}
        with self._database.transaction() as connection:
            connection.execute(
                update(versions).where(self._named(name), versions.c.active).values(active=False)
            )
            connection.execute(insert(versions).values(**row, **asdict(version), active=True))
            announce(connection, "adapter", [name])

    def activate(self, name: str, version: int) -> None:
        chosen = versions.c.version == version
        changing = update(versions).where(self._named(name), versions.c.active != chosen)
        with self._database.transaction() as connection:
            connection.execute(changing.values(active=chosen))
            announce(connection, "adapter", [name])

    def delete(self, name: str) -> None:
        with self._database.transaction() as connection:
            connection.execute(delete(versions).where(self._named(name)))
            announce(connection, "adapter", [name])

    def _named(self, name: str) -> ColumnElement[bool]:
        return and_(versions.c.base == self._base, versions.c.name == name)
