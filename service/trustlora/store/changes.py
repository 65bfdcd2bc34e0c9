"""What has been written lately, so that every replica can follow, and how far each has come."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import ColumnElement, Connection, Double, cast, delete, func, select

from trustlora.store.database import Database, upsert
from trustlora.store.tables import changes, replicas

Kind = Literal["adapter", "tables", "tenant", "access", "labels"]
_ALIVE_SECONDS = 5
_FORGOTTEN_SECONDS = 3600


@dataclass(frozen=True)
class Change:
    kind: Kind
    name: str
    """Of the adapter, of the set of calibration images, or else of the tenant."""


def announce(connection: Connection, kind: Kind, names: Iterable[str]) -> None:
    """In the write's own transaction, whose lock makes numbers rise in the order of commits."""
    number = _latest(connection) + 1
    upsert(connection, changes, [{"kind": kind, "name": n, "number": number} for n in set(names)])


def _latest(connection: Connection) -> int:
    return connection.scalar(select(func.max(changes.c.number))) or 0


def _now() -> ColumnElement[float]:
    """The server's clock, since replicas' own may disagree."""
    return cast(func.extract("epoch", func.clock_timestamp()), Double)


class ChangeStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._replica = secrets.token_hex(8)

    def latest(self) -> int:
        with self._database.reading() as connection:
            return _latest(connection)

    def after(self, number: int) -> tuple[set[Change], int]:
        """And the number to ask with next."""
        with self._database.reading() as connection:
            rows = connection.execute(select(changes).where(changes.c.number > number)).all()
        latest = max((row.number for row in rows), default=number)
        return {Change(row.kind, row.name) for row in rows}, latest

    def report(self, seen: int) -> None:
        with self._database.unlocked() as connection:
            row = {"id": self._replica, "seen": seen, "seen_at": connection.scalar(select(_now()))}
            upsert(connection, replicas, [row])

    def others(self) -> list[int]:
        """What each other living replica has seen."""
        alive = replicas.c.id != self._replica, replicas.c.seen_at > _now() - _ALIVE_SECONDS
        with self._database.reading() as connection:
            return list(connection.scalars(select(replicas.c.seen).where(*alive)))

    def leave(self) -> None:
        gone = (replicas.c.id == self._replica) | (replicas.c.seen_at < _now() - _FORGOTTEN_SECONDS)
        with self._database.unlocked() as connection:
            connection.execute(delete(replicas).where(gone))
