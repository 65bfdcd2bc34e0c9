"""Opens the database and brings it to the current schema."""

import logging
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import alembic.command
import alembic.config
import alembic.util
import filelock
from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, make_url
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from trustlora.errors import Conflict, InvalidInput, Unavailable

_log = logging.getLogger(__name__)


class Database:
    def __init__(self, path: Path, engine: Engine) -> None:
        self.path = path
        self._engine = engine

    def transaction(self) -> AbstractContextManager[Connection]:
        """Durable once it exits. It takes the write lock first, so that it waits its turn."""
        return self._begin("BEGIN IMMEDIATE")

    def reading(self) -> AbstractContextManager[Connection]:
        return self._begin("BEGIN")

    @contextmanager
    def _begin(self, statement: str) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(statement)
                yield connection
        except OperationalError as error:
            _log.error("The database failed: %s", error.orig)
            raise Unavailable(f"The database failed ({error.orig}). Nothing changed.") from error


def upsert(
    connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]], *changing: str
) -> None:
    """Where a row exists, its `changing` columns are replaced. By default that is all of them."""
    statement = insert(table)
    names = changing or [column.name for column in table.c if not column.primary_key]
    changes = {name: statement.excluded[name] for name in names}
    connection.execute(
        statement.on_conflict_do_update(index_elements=table.primary_key, set_=changes), rows
    )


def database_path(state_dir: Path, url: str | None) -> Path:
    if url is None:
        return (state_dir / "trustlora.db").resolve()
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        parsed = None
    if not parsed or parsed.drivername != "sqlite" or parsed.database in (None, "", ":memory:"):
        raise InvalidInput("--database-url must name a SQLite file, as in sqlite:///state.db.")
    return Path(str(parsed.database)).resolve()


@contextmanager
def open_database(path: Path, *, exclusive: bool = True) -> Iterator[Database]:
    """A service is `exclusive`. It serves from memory, so a second would miss its writes."""
    with ExitStack() as stack:
        engine = create_engine(URL.create("sqlite", database=str(path)))
        event.listen(engine, "connect", _configure)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if exclusive:
                lock = filelock.FileLock(f"{path}.lock", timeout=0, thread_local=False)
                stack.enter_context(lock)
            stack.callback(engine.dispose)
            with engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                _migrate(connection)
        except filelock.Timeout:
            raise Conflict(
                f"Another trustlora is using {path}. Stop it, or pass another --state-dir."
            ) from None
        except alembic.util.CommandError as error:
            raise InvalidInput(f"{path} is from a newer release ({error}). Upgrade.") from error
        except (DBAPIError, OSError) as error:
            cause = getattr(error, "orig", error)
            raise InvalidInput(f"The database {path} cannot be opened: {cause}.") from error
        yield Database(path, engine)


@contextmanager
def scratch_copy(path: Path | None) -> Iterator[Database]:
    """Of a database that may be in use, or an empty one. Only the copy is migrated."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy.db")
        if path is not None:
            try:
                with (
                    closing(sqlite3.connect(path)) as source,
                    closing(sqlite3.connect(copy)) as target,
                ):
                    source.backup(target)
            except sqlite3.Error as error:
                raise InvalidInput(f"The database {path} cannot be read: {error}.") from error
        with open_database(copy) as database:
            yield database


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # The driver would leave schema changes outside transactions, so we issue BEGIN ourselves.
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")


def _migrate(connection: Connection) -> None:
    config = alembic.config.Config(attributes={"connection": connection})
    location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    alembic.command.upgrade(config, "head")
