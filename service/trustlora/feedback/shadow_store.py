"""Stores what two versions answered for the same predictions, and reads it back in pairs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import delete, select

from trustlora.store.changes import announce
from trustlora.store.database import Database, upsert
from trustlora.store.tables import feedback
from trustlora.store.tables import shadow_answers as answers

# Of a tenant's audited answers, and as many of the others. Each image has two.
_MOST_KEPT = 40_000


class ShadowAnswer(NamedTuple):
    """One version's answer to the image of one prediction."""

    tenant: str
    scale: str
    nonce: str
    issued_at: float
    image: int
    audit: bool
    answer: str
    score: float


class Pair(NamedTuple):
    """Two versions' answers to one picture, and its label if it has one."""

    answers: tuple[str, str]
    scores: tuple[float, float]
    audit: bool
    is_labelled: bool
    label: str | None


class ShadowStore:
    """The answers in the database. They are filed by scale, so any threshold can judge them."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, tenant: str, rows: Sequence[ShadowAnswer]) -> None:
        # Two versions with one scale give the same row.
        distinct = {(row.scale, row.nonce): row._asdict() for row in rows}
        audited = [row.nonce for row in rows if row.audit]
        labelled = select(feedback.c.nonce).filter_by(tenant=tenant).limit(1)
        with self._database.transaction() as connection:
            upsert(connection, answers, list(distinct.values()))
            if connection.scalar(labelled.where(feedback.c.nonce.in_(audited))):
                announce(connection, "labels", [tenant])  # Those came first, and now say more.

    def trim(self, tenant: str) -> None:
        """Deletes a tenant's oldest answers, beyond those that a comparison reads."""
        with self._database.transaction() as connection:
            for audit in (False, True):
                own = answers.c.tenant == tenant, answers.c.audit == audit
                newest = (
                    select(answers.c.issued_at).where(*own).order_by(answers.c.issued_at.desc())
                )
                if (edge := connection.scalar(newest.offset(_MOST_KEPT).limit(1))) is not None:
                    connection.execute(delete(answers).where(*own, answers.c.issued_at <= edge))

    def pairs(self, tenant: str, first: str, second: str) -> list[Pair]:
        """Each picture that was answered on both scales, once.

        Of its copies, an audited one with a label stands for it, and otherwise the last.
        """
        one, other = answers.alias(), answers.alias()

        def is_same(table: Any) -> Any:
            return (table.c.tenant == one.c.tenant) & (table.c.nonce == one.c.nonce)

        query = (
            select(one.c.image, one.c.answer, other.c.answer, one.c.score, other.c.score)
            .add_columns(one.c.audit, feedback.c.nonce.is_not(None), feedback.c.label)
            .select_from(one.join(other, is_same(other)).outerjoin(feedback, is_same(feedback)))
            .where(one.c.tenant == tenant, one.c.scale == first, other.c.scale == second)
            .order_by(one.c.audit & feedback.c.nonce.is_not(None), one.c.issued_at)
        )
        with self._database.reading() as connection:
            rows = connection.execute(query)
            by_image = {
                r[0]: Pair((r[1], r[2]), (r[3], r[4]), r[5], bool(r[6]), r[7]) for r in rows
            }
        return list(by_image.values())
