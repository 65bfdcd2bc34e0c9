"""Stores the labels that people gave to predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Connection, func, select

from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.store.changes import announce
from trustlora.store.database import Database, upsert
from trustlora.store.tables import feedback

_COLUMNS = {
    "nonce": str,
    "issued_at": float,
    "predicted": int,
    "score": float,
    "confidence": float,
    "accepted": bool,
    "wrong": bool,
    "image": int,
    "series": int,
    "accepted_so_far": int,
    "rejected_so_far": int,
}


@dataclass(frozen=True)
class Labels:
    """Labels of n audited answers, each field shaped (n,).

    They are in the order of their predictions, which no labeller can choose.
    """

    nonce: NDArray[np.str_]
    issued_at: Floats
    predicted: Integers
    score: Floats
    confidence: Floats
    accepted: Flags
    wrong: Flags
    image: Integers
    series: Integers
    accepted_so_far: Integers
    rejected_so_far: Integers

    def __len__(self) -> int:
        return len(self.nonce)

    def take(self, rows: Integers | slice) -> "Labels":
        return Labels(**{name: getattr(self, name)[rows] for name in _COLUMNS})

    def distinct(self) -> "Labels":
        """Only each image's last label."""
        _, from_the_end = np.unique(self.image[::-1], return_index=True)
        return self.take(np.sort(len(self) - 1 - from_the_end))


def latest_labels(connection: Connection, most: int, *chosen: ColumnElement[bool]) -> Labels:
    query = select(*(feedback.c[name] for name in _COLUMNS)).where(feedback.c.audit, *chosen)
    newest_first = query.order_by(feedback.c.issued_at.desc(), feedback.c.nonce.desc())
    rows = connection.execute(newest_first.limit(most)).all()[::-1]
    columns: list[Any] = [
        np.array([row[i] for row in rows], kind) for i, kind in enumerate(_COLUMNS.values())
    ]
    return Labels(*columns)


class LabelStore:
    """The labels in the database."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, rows: Sequence[dict[str, Any]]) -> None:
        """Stores labels. A later one for a prediction replaces the earlier one."""
        with self._database.transaction() as connection:
            upsert(connection, feedback, [row | {"used": False} for row in rows], "label", "wrong")
            if audited := [row["tenant"] for row in rows if row["audit"]]:
                announce(connection, "labels", audited)

    def tenants(self) -> set[str]:
        with self._database.reading() as connection:
            return set(connection.scalars(select(feedback.c.tenant).distinct()))

    def audited(self, tenant: str, promise: str, most: int) -> tuple[Labels, Labels, int]:
        """The latest of all answers, the latest accepted ones, and how many were accepted."""
        own = feedback.c.tenant == tenant, feedback.c.promise == promise
        count = select(func.count()).where(*own, feedback.c.audit, feedback.c.accepted)
        with self._database.reading() as connection:
            return (
                latest_labels(connection, most, *own),
                latest_labels(connection, most, *own, feedback.c.accepted),
                connection.execute(count).scalar_one(),
            )
