"""Opens a database and brings it to the current schema."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import alembic.command
import alembic.config
import alembic.util
import filelock
from sqlalchemy.exc import DBAPIError

from trustlora.errors import Conflict, InvalidInput, Unavailable
from trustlora.store.database import Database, cause_of
from trustlora.store.drivers import connect
from trustlora.store.location import Location, name_of
from trustlora.store.sqlite_file import LOCK_SUFFIX, SqliteFile


@contextmanager
def open_database(
    location: Location,
    *,
    exclusive: bool = True,
    schema: str | None = "head",
    timeout: float | None = None,
) -> Iterator[Database]:
    """Opens a database, and migrates it to `schema`. With None it is left as it is.

    `exclusive` locks a SQLite file against other processes. A service needs that, since SQLite has
    no turns for replicas. `timeout` limits PostgreSQL's silences once it has been migrated, which
    may take any time.
    """
    name = name_of(location)
    with ExitStack() as stack:
        try:
            if isinstance(location, Path):
                file = stack.enter_context(_open_file(location, exclusive))
                database = Database(name, engine := connect(file), file)
            else:
                database = Database(name, engine := connect(location))
            stack.callback(engine.dispose)
            engine.connect().close()
            if schema:
                _migrate(database, schema)
            if timeout and database.is_shared:
                from trustlora.store.deadline import limit_waits  # psycopg is an extra.

                limit_waits(engine, timeout)
        except filelock.Timeout:
            raise Conflict(
                f"Another trustlora is using {name}. Stop it, or pass another --state-dir. "
                "Replicas need PostgreSQL."
            ) from None
        except alembic.util.CommandError as error:
            raise InvalidInput(f"{name} is from a newer release ({error}). Upgrade.") from error
        except (Unavailable, DBAPIError, sqlite3.Error, OSError) as error:
            cause = cause_of(error.__cause__ or error)
            raise InvalidInput(f"The database {name} cannot be opened: {cause}.") from error
        yield database


@contextmanager
def _open_file(path: Path, exclusive: bool) -> Iterator[SqliteFile]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if exclusive:
            lock = filelock.FileLock(f"{path}{LOCK_SUFFIX}", timeout=0, thread_local=False)
            stack.enter_context(lock)
        yield stack.enter_context(closing(SqliteFile(path, exclusive=exclusive)))


def _migrate(database: Database, schema: str) -> None:
    """Upgrades the database to `schema`.

    It runs under the write lock and in one transaction, so replicas may start together, or die.
    """
    with database.transaction() as connection:
        config = alembic.config.Config(attributes={"connection": connection})
        location = str(Path(__file__).with_name("migrations"))
        config.set_main_option("script_location", location.replace("%", "%%"))
        alembic.command.upgrade(config, schema)
