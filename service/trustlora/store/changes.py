"""The change feed that replicas follow, and the record of how far each has come."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import ColumnElement, Connection, Double, cast, delete, func, select

from trustlora.store.database import Database, upsert
from trustlora.store.tables import changes, replicas

Kind = Literal["model", "adapter", "tables", "tenant", "access", "labels", "alarms"]
_ALIVE_SECONDS = 5
_FORGOTTEN_SECONDS = 3600


@dataclass(frozen=True)
class Change:
    """A notice that one thing was written: its kind and its name."""

    kind: Kind
    name: str
    """The name of the model, the adapter, the set of calibration images, or else the tenant."""


def announce(connection: Connection, kind: Kind, names: Iterable[str]) -> None:
    """Adds changes to the feed.

    Call it in the write's own transaction, whose lock makes numbers rise in the order of commits.
    """
    number = _latest(connection) + 1
    upsert(connection, changes, [{"kind": kind, "name": n, "number": number} for n in set(names)])


def _latest(connection: Connection) -> int:
    return connection.scalar(select(func.max(changes.c.number))) or 0


def _now() -> ColumnElement[float]:
    """The server's clock, since replicas' own may disagree."""
    return cast(func.extract("epoch", func.clock_timestamp()), Double)


class ChangeStore:
    """One replica's access to the change feed, and to the other replicas' places in it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._replica = secrets.token_hex(8)

    def latest(self) -> int:
        with self._database.reading() as connection:
            return _latest(connection)

    def after(self, number: int) -> tuple[set[Change], int]:
        """The changes since `number`, and the number to ask with next."""
        with self._database.reading() as connection:
            rows = connection.execute(select(changes).where(changes.c.number > number)).all()
        latest = max((row.number for row in rows), default=number)
        return {Change(row.kind, row.name) for row in rows}, latest

    def report(self, seen: int) -> None:
        """Records that this replica is alive, and has seen the changes up to `seen`."""
        with self._database.unlocked() as connection:
            row = {"id": self._replica, "seen": seen, "seen_at": connection.scalar(select(_now()))}
            upsert(connection, replicas, [row])

    def others(self) -> list[int]:
        """The number of the last change that each other living replica has seen."""
        alive = replicas.c.id != self._replica, replicas.c.seen_at > _now() - _ALIVE_SECONDS
        with self._database.reading() as connection:
            return list(connection.scalars(select(replicas.c.seen).where(*alive)))

    def leave(self) -> None:
        gone = (replicas.c.id == self._replica) | (replicas.c.seen_at < _now() - _FORGOTTEN_SECONDS)
        with self._database.unlocked() as connection:
            connection.execute(delete(replicas).where(gone))
