"""Backup and restore of whole databases, even while in use. A copy is always a SQLite file."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from alembic.migration import MigrationContext
from sqlalchemy import Connection, LargeBinary, insert, inspect, select

from trustlora.errors import Conflict, InvalidInput, NotFound
from trustlora.store.database import Database
from trustlora.store.location import Location, name_of
from trustlora.store.opening import open_database
from trustlora.store.sqlite_file import connect_to_existing
from trustlora.store.tables import changes, metadata, replicas, tenant_revisions


def back_up(source: Location, file: Path) -> None:
    """Copies a database to a new file, which appears whole or not at all.

    Only its owner can read it.
    """
    if file.exists():
        raise Conflict(f"{file} exists. Pass another name.")
    if not file.parent.is_dir():
        raise NotFound(f"There is no folder {file.parent}.")
    with tempfile.TemporaryDirectory(dir=file.parent, suffix=".partial") as folder:
        _snapshot(source, copy := Path(folder, "copy.db"))
        copy.chmod(0o600)
        os.replace(copy, file)


def restore(file: Path, target: Location) -> None:
    """Copies a backup into a database that has no tenants yet."""
    if not file.is_file():
        raise NotFound(f"There is no backup at {file}.")
    with scratch_copy(file) as source, source.reading() as rows:
        if not _has_tenants(rows):
            raise InvalidInput(f"{file} is not a trustlora backup: it has no tenants.")
        with open_database(target) as database, database.transaction() as connection:
            if _has_tenants(connection):
                raise Conflict(
                    f"{database.name} already has tenants, and nothing is ever overwritten. "
                    "Restore into a new database, before any service starts on it."
                )
            _copy_rows(rows, connection)


@contextmanager
def scratch_copy(source: Location | None) -> Iterator[Database]:
    """A temporary copy of a database, or an empty one for None. Only the copy is migrated."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy.db")
        if source is not None:
            _snapshot(source, copy)
        with open_database(copy) as database:
            yield database


def _snapshot(source: Location, file: Path) -> None:
    if isinstance(source, Path):
        try:
            with closing(connect_to_existing(source)) as old, closing(sqlite3.connect(file)) as new:
                old.backup(new)
                # Without its stamp, a service never takes the copy for its own file.
                new.execute("PRAGMA user_version=0")
        except sqlite3.Error as error:
            raise InvalidInput(f"The database {source} cannot be copied: {error}.") from error
        return
    with open_database(source, schema=None) as database, database.reading() as rows:
        if not (schema := MigrationContext.configure(rows).get_current_revision()):
            raise NotFound(f"No trustlora has used {name_of(source)} yet.")
        with open_database(file, schema=schema) as copy, copy.transaction() as connection:
            _copy_rows(rows, connection)


def _has_tenants(connection: Connection) -> bool:
    return connection.scalar(select(tenant_revisions.c.tenant).limit(1)) is not None


def _copy_rows(source: Connection, target: Connection) -> None:
    """Copies all rows. Both databases have one schema, which may be older than this release's."""
    present = inspect(target)
    for table in metadata.sorted_tables:
        if table in (changes, replicas) or not present.has_table(table.name):
            continue
        columns = [table.c[column["name"]] for column in present.get_columns(table.name)]
        at_once = 4 if any(isinstance(column.type, LargeBinary) for column in columns) else 2000
        rows = source.execute(select(*columns).execution_options(yield_per=at_once))
        for some_rows in rows.mappings().partitions():
            target.execute(insert(table), list(map(dict, some_rows)))
