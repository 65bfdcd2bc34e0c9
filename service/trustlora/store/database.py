"""Transactions that behave alike on SQLite and PostgreSQL: one writer at a time."""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from sqlalchemy import Connection, Engine, Row, Table, exc
from sqlalchemy.dialects import postgresql, sqlite

from trustlora.errors import InvalidInput, Unavailable
from trustlora.store.sqlite_file import FileDisplaced, SqliteFile

# PostgreSQL's advisory locks. Every release must use these numbers.
_WRITE_LOCK, _TURN_LOCK = 0x7472_7573_0001, 0x7472_7573_0002
_DEFECTS = (exc.IntegrityError, exc.ProgrammingError, exc.DataError)
_UNTRANSLATABLE_CHARACTER = "22P05"
_SECONDS_BETWEEN_COMPLAINTS = 30
_UNREACHABLE = "The database cannot be reached. Nothing changed. Retry shortly."

AnyRow = Row[*tuple[Any, ...]]

_log = logging.getLogger(__name__)


class Database:
    """A SQLite or PostgreSQL database, whose failures are raised as `Unavailable`.

    This is the one back-off after an outage: from a failed `probe` until one succeeds, every use
    fails at once. So no caller waits out a time-out, and none needs a timer of its own.

    A SQLite `file` that is no longer at its path is such an outage. Each use checks that too.
    """

    def __init__(self, name: str, engine: Engine, file: SqliteFile | None = None) -> None:
        self.name = name
        self.is_shared = engine.dialect.name == "postgresql"
        """Whether other replicas may be using it."""
        self.is_up = True
        """As the last `probe` found it."""
        self._engine = engine
        self._file = file
        self._why_down = _UNREACHABLE
        self._turn = threading.local()
        self._complain_from = 0.0

    def probe(self) -> None:
        """Tries the database, and sets `is_up`. A service calls this several times a second."""
        try:
            with self._failing_clearly():
                if self._file:
                    self._file.probe()
                with self._engine.connect() as connection:
                    # An unread row would keep this connection on an old snapshot of SQLite's.
                    connection.exec_driver_sql("SELECT 1 FROM alembic_version").all()
        except Unavailable as error:
            self._why_down = str(error) if isinstance(error, FileDisplaced) else _UNREACHABLE
            self.is_up = False
            return
        if not self.is_up:
            _log.warning("The database answers again.")
        self.is_up = True

    def check_up(self) -> None:
        if not self.is_up:
            raise Unavailable(self._why_down)

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """A write transaction, durable once it exits. It waits for the write lock first.

        Whatever this thread reads or writes inside it is part of it.
        """
        if (outer := getattr(self._turn, "transaction", None)) is not None:
            yield outer
            return
        lock = f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})"
        with self._begin(lock if self.is_shared else "BEGIN IMMEDIATE", writes=True) as connection:
            self._turn.transaction = connection
            try:
                yield connection
            finally:
                self._turn.transaction = None

    def reading(self) -> AbstractContextManager[Connection]:
        """A read-only transaction, which sees one moment's state."""
        if (outer := getattr(self._turn, "transaction", None)) is not None:
            return nullcontext(outer)
        snapshot = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        return self._begin(snapshot if self.is_shared else "BEGIN", writes=False)

    def unlocked(self) -> AbstractContextManager[Connection]:
        """A write transaction with no lock, for rows that only this process writes."""
        lazily = "SET LOCAL synchronous_commit = off"
        return self._begin(lazily if self.is_shared else "BEGIN IMMEDIATE", writes=True)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps other replicas from their turns, over any number of this thread's transactions.

        Those share the lock's connection, so none can commit once the lock is lost.
        """
        self.check_up()
        if not self.is_shared:
            yield
            return
        with self._failing_clearly(), self._engine.connect() as connection:
            # The server takes the lock from a replica that hangs.
            connection.exec_driver_sql("SET idle_session_timeout = '60s'")
            connection.exec_driver_sql(f"SELECT pg_advisory_lock({_TURN_LOCK})")
            connection.commit()
            self._turn.connection = connection
            try:
                yield
            finally:
                self._turn.connection = None
                _end_turn(connection)

    @contextmanager
    def _begin(self, statement: str, *, writes: bool) -> Iterator[Connection]:
        self.check_up()
        with self._failing_clearly():
            if self._file:
                self._file.check()
            with self._connected() as connection, connection.begin():
                connection.exec_driver_sql(statement)
                if self._file and writes:
                    self._file.stamp(connection.exec_driver_sql)
                yield connection
                if self._file and writes:
                    self._file.check()
            if self._file and writes:
                self._file.finish_write()

    def _connected(self) -> AbstractContextManager[Connection]:
        held: Connection | None = getattr(self._turn, "connection", None)
        if held is not None and held.invalidated:
            raise Unavailable("The connection to the database was lost. Retry shortly.")
        return self._engine.connect() if held is None else nullcontext(held)

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except _DEFECTS as error:
            if getattr(error.orig, "sqlstate", None) == _UNTRANSLATABLE_CHARACTER:
                raise InvalidInput(
                    f"The database cannot store this text: {cause_of(error)}. Leave the character "
                    "out, or back the database up and restore it into a UTF8 one."
                ) from error
            raise
        except FileDisplaced as error:
            self._complain(str(error))
            raise
        except (exc.DBAPIError, exc.TimeoutError, sqlite3.Error) as error:
            self._complain(cause := cause_of(error))
            # A server's errors name its host and user. And a commit may outlive its connection.
            outcome = ", so a write may not have been stored" if self.is_shared else f" ({cause})"
            raise Unavailable(f"The database failed{outcome}. Retry shortly.") from error

    def _complain(self, cause: str) -> None:
        if time.monotonic() >= self._complain_from:
            self._complain_from = time.monotonic() + _SECONDS_BETWEEN_COMPLAINTS
            _log.error("The database failed: %s", cause)


def _end_turn(connection: Connection) -> None:
    if connection.invalidated:
        return
    try:
        connection.exec_driver_sql("RESET idle_session_timeout; SELECT pg_advisory_unlock_all()")
        connection.commit()
    except exc.DBAPIError:  # What was committed stands, and closing the connection unlocks too.
        connection.invalidate()


def cause_of(error: BaseException) -> str:
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]


def upsert(
    connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]], *changing: str
) -> None:
    """Inserts rows. Where one exists, its `changing` columns (by default all) are replaced."""
    statement = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)
    names = changing or [column.name for column in table.c if not column.primary_key]
    changes = {name: statement.excluded[name] for name in names}
    connection.execute(
        statement.on_conflict_do_update(index_elements=table.primary_key, set_=changes), rows
    )
