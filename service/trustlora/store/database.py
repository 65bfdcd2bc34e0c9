"""Opens the database and brings it to the current schema."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import alembic.command
import alembic.config
import alembic.util
import filelock
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from trustlora.errors import Conflict, InvalidInput, Unavailable

_log = logging.getLogger(__name__)


class Database:
    def __init__(self, path: Path, engine: Engine) -> None:
        self.path = path
        self._engine = engine

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Durable once it exits."""
        try:
            with self._engine.begin() as connection:
                yield connection
        except OperationalError as error:
            _log.error("The database failed: %s", error.orig)
            raise Unavailable(f"The database failed ({error.orig}). Nothing changed.") from error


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
def open_database(path: Path) -> Iterator[Database]:
    with ExitStack() as stack:
        engine = create_engine(URL.create("sqlite", database=str(path)))
        event.listen(engine, "connect", _configure)
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # A process serves from memory, so a second one would miss the first one's writes.
            stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=0, thread_local=False))
            stack.callback(engine.dispose)
            with engine.begin() as connection:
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
