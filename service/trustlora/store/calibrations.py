"""Storage for calibration tables made after `fit`, and for tenants' own calibration images."""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime

from sqlalchemy import Connection, Table, delete, insert, select, update

from trustlora.errors import NotFound
from trustlora.store.changes import announce
from trustlora.store.database import Database, upsert
from trustlora.store.tables import calibration_tables as tables
from trustlora.store.tables import calibration_views as views
from trustlora.store.tables import recalibrations, trust_references
from trustlora.store.tables import tenant_calibrations as owners
from trustlora.store.tables import tenant_revisions as log


def content_digest(content: bytes) -> bytes:
    """Identifies a stored table or TRUST reference, so that it need not be kept to be known."""
    return hashlib.sha256(content).digest()


def forget_tenant(connection: Connection, tenant: str, base: str | None = None) -> None:
    """Deletes a tenant's own calibration for one base, or for all, and any from its labels."""
    chosen = {"tenant": tenant} | ({"base": base} if base else {})
    for table in (tables, views, trust_references):
        sets = select(owners.c.images).filter_by(**chosen)
        connection.execute(delete(table).where(table.c.images.in_(sets)))
    for table in (owners, recalibrations):
        connection.execute(delete(table).filter_by(**chosen))
    announce(connection, "tenant", [tenant])


class CalibrationStore:
    """The repository of one base model's calibration tables, images and TRUST references.

    `images` names a set of calibration images: a model folder's digest of them, or a tenant's
    token.
    """

    def __init__(self, database: Database, base: str) -> None:
        self._database = database
        self._base = base

    def tenants_sets(self) -> dict[str, str]:
        """The name of each tenant's own set of images, for the tenants that have one."""
        query = select(owners.c.tenant, owners.c.images).where(owners.c.base == self._base)
        with self._database.reading() as connection:
            return {row.tenant: row.images for row in connection.execute(query)}

    def bases_by_tenant(self) -> dict[str, set[str]]:
        """Every base for which each tenant has images of its own."""
        bases = defaultdict(set)
        with self._database.reading() as connection:
            for row in connection.execute(select(owners.c.tenant, owners.c.base)):
                bases[row.tenant].add(row.base)
        return bases

    def mixes(self, images: str) -> dict[str, bool]:
        """Whether each stored mix's table is one that other mixes fall back on."""
        query = select(tables.c.mix, tables.c.is_fallback).where(tables.c.images == images)
        with self._database.reading() as connection:
            return {row.mix: row.is_fallback for row in connection.execute(query)}

    def table(self, images: str, mix: str) -> bytes:
        query = select(tables.c.content).where(tables.c.images == images, tables.c.mix == mix)
        with self._database.reading() as connection:
            return connection.execute(query).scalar_one()

    def find_table(self, images: str, mix: str) -> bytes | None:
        query = select(tables.c.content).filter_by(images=images, mix=mix)
        with self._database.reading() as connection:
            return connection.scalar(query)

    def background_mixes(self, images: str) -> set[str]:
        """The mixes of the stored tables that no other mix falls back on, of whatever base."""
        return {mix for mix, is_fallback in self.mixes(images).items() if not is_fallback}

    def add_table(
        self,
        images: str,
        mix: str,
        content: bytes,
        *,
        replace: bool = False,
        instead_of: bytes | None = None,
    ) -> bool:
        """Stores a mix's table for a set of images, and returns whether it did.

        Without `replace` the first one stays, so that replicas which each made it come to one
        threshold. Only one whose `content_digest` is `instead_of` gives way.
        """
        row = {"images": images, "mix": mix}
        with self._database.transaction() as connection:
            present = connection.scalar(select(tables.c.content).filter_by(**row))
            if not (replace or present is None or content_digest(present) == instead_of):
                return False
            upsert(connection, tables, [row | {"is_fallback": False, "content": content}])
            announce(connection, "tables", [images])
        return True

    def rewrite_table(self, images: str, mix: str, old: bytes, new: bytes) -> None:
        """Stores the same table in another form, unless it was replaced or deleted meanwhile."""
        self._rewrite(tables, images, mix, old, new)

    def delete_tables(self, images: str, mixes: Iterable[str]) -> None:
        """Deletes these mixes' tables and TRUST references. A fallback keeps both."""
        fallbacks = select(tables.c.mix).filter_by(images=images, is_fallback=True)
        with self._database.transaction() as connection:
            deleted = 0
            for mix in set(mixes).difference(connection.scalars(fallbacks)):
                row = {"images": images, "mix": mix}
                deleted += connection.execute(delete(tables).filter_by(**row)).rowcount
                connection.execute(delete(trust_references).filter_by(**row))
            if deleted:
                announce(connection, "tables", [images])

    def trust_reference(self, images: str, mix: str) -> bytes | None:
        query = select(trust_references.c.content).filter_by(images=images, mix=mix)
        with self._database.reading() as connection:
            return connection.scalar(query)

    def add_trust_reference(self, images: str, mix: str, content: bytes) -> None:
        with self._database.transaction() as connection:
            upsert(
                connection, trust_references, [{"images": images, "mix": mix, "content": content}]
            )

    def rewrite_trust_reference(self, images: str, mix: str, old: bytes, new: bytes) -> None:
        """As `rewrite_table`."""
        self._rewrite(trust_references, images, mix, old, new)

    def _rewrite(self, table: Table, images: str, mix: str, old: bytes, new: bytes) -> None:
        unchanged = update(table).filter_by(images=images, mix=mix, content=old)
        with self._database.transaction() as connection:
            connection.execute(unchanged.values(content=new))

    def image_index(self, images: str) -> bytes:
        with self._database.reading() as connection:
            query = select(owners.c.image_index).where(owners.c.images == images)
            return connection.execute(query).scalar_one()

    def views(self, images: str) -> Iterator[bytes]:
        query = select(views.c.pixels).where(views.c.images == images).order_by(views.c.position)
        with self._database.reading() as connection:
            yield from connection.scalars(query.execution_options(yield_per=64))

    def give_tenant(
        self,
        tenant: str,
        index: bytes,
        pixels: Iterable[bytes],
        fallbacks: Mapping[str, bytes],
        others: Mapping[str, bytes],
    ) -> None:
        """Replaces a tenant's own calibration in one step. The tables are by mix."""
        images = secrets.token_hex(16)
        latest = select(log.c.action).where(log.c.tenant == tenant).order_by(log.c.revision.desc())
        with self._database.transaction() as connection:
            if connection.scalar(latest.limit(1)) == "delete":
                raise NotFound(f"The tenant {tenant} was deleted meanwhile.")
            forget_tenant(connection, tenant, self._base)
            owner = {"tenant": tenant, "base": self._base, "created_at": datetime.now(UTC)}
            connection.execute(insert(owners).values(**owner, images=images, image_index=index))
            for position, view in enumerate(pixels):
                row = {"images": images, "position": position, "pixels": view}
                connection.execute(insert(views), row)
            for mix, content in {**others, **fallbacks}.items():
                table = {"images": images, "mix": mix, "content": content}
                connection.execute(insert(tables).values(**table, is_fallback=mix in fallbacks))

    def take_from_tenant(self, tenant: str) -> None:
        with self._database.transaction() as connection:
            forget_tenant(connection, tenant, self._base)
