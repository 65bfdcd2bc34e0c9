"""The review queue: a tenant's kept pictures, as reviewers see and take them."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from sqlalchemy import ColumnElement, or_, select, tuple_, update

from trustlora.errors import Forbidden, InvalidId, NotFound, Unavailable
from trustlora.feedback.prediction_ids import PredictionIdSigner, PredictionRecord
from trustlora.review.keeper import PictureKeeper
from trustlora.review.store import PictureStore, Status
from trustlora.store.database import AnyRow
from trustlora.store.tables import kept_pictures as kept

LEASE_SECONDS = 300

_ORDER = kept.c.issued_at, kept.c.nonce


@dataclass(frozen=True)
class ReviewItem:
    """One kept picture."""

    id: str
    """The prediction's."""
    created_at: datetime
    decision: Literal["accept", "reject"]
    reason: str | None
    audit: bool
    answer: str | None
    """The model's. It is hidden for an audited picture until that has its label."""
    version: int
    status: Status
    label: str | None
    """A person's, where the status is `labelled`. None there means none of the classes."""
    reference: str | None
    """The request's X-Reference."""


class ReviewQueue:
    """Lists, leases, skips and erases kept pictures. Labels come through `LabelRecorder`."""

    def __init__(
        self, store: PictureStore, keeper: PictureKeeper, signer: PredictionIdSigner
    ) -> None:
        self.store = store
        self._keeper = keeper
        self._signer = signer

    def catch_up(self) -> None:
        """Stores this replica's latest pictures, if it can. On a full disk, reading goes on."""
        with suppress(Unavailable):
            self._keeper.flush()

    def page(
        self, tenant: str, status: Status, limit: int, after: str | None
    ) -> tuple[list[ReviewItem], str | None]:
        """Pictures from the oldest on, and the cursor of the next page."""
        self.catch_up()
        query = select(kept).filter_by(tenant=tenant, status=status).order_by(*_ORDER)
        if after:
            issued_at, _, nonce = after.partition("-")
            query = query.where(tuple_(*_ORDER) > (float(issued_at), nonce))
        with self.store.database.reading() as connection:
            rows = connection.execute(query.limit(limit + 1)).all()
        last = rows[limit - 1] if len(rows) > limit else None
        return list(
            map(self._item, rows[:limit])
        ), f"{last.issued_at!r}-{last.nonce}" if last else None

    def claim(self, tenant: str, reviewer: str, count: int) -> list[ReviewItem]:
        """Leases the oldest open pictures that nobody else holds. One's own come first again."""
        self.catch_up()
        now, query = time.time(), select(kept).filter_by(tenant=tenant, status="open")
        is_free = or_(kept.c.leased_until < now, kept.c.reviewer == reviewer)
        with self.store.database.transaction() as connection:
            # Other reviewers hold few, so one's own are among the oldest that are free.
            rows = connection.execute(query.where(is_free).order_by(*_ORDER).limit(count + 200))
            chosen = sorted(rows, key=lambda row: row.reviewer != reviewer)[:count]
            own = update(kept).filter_by(tenant=tenant)
            own = own.where(kept.c.nonce.in_([row.nonce for row in chosen]))
            connection.execute(own.values(reviewer=reviewer, leased_until=now + LEASE_SECONDS))
        return list(map(self._item, chosen))

    def skip(self, tenant: str, ids: Sequence[str]) -> int:
        """Sets open pictures aside. Returns how many were open."""
        return self._change(tenant, ids, kept.c.status == "open", status="skipped")

    def reopen(
        self, tenant: str, ids: Sequence[str], reviewer: str | None, *, only_own: bool = False
    ) -> int:
        """Puts pictures back in the queue. They train and certify nothing until labelled anew.

        With `only_own`, those that anyone but `reviewer` has labelled keep their labels.
        """
        lease = time.time() + LEASE_SECONDS if reviewer else 0
        changes = {"status": "open", "label": None, "reviewer": reviewer, "leased_until": lease}
        chosen: ColumnElement[bool] = kept.c.status.in_(["skipped", "labelled"])
        if only_own:
            chosen &= (kept.c.status == "skipped") | (kept.c.reviewer == (reviewer or ""))
        return self._change(tenant, ids, chosen, **changes)

    def content(self, token: str, only_for: str | None) -> bytes:
        record = self._open(token, only_for)
        if (content := self.store.content(record.tenant, record.nonce)) is None:
            self.catch_up()
            content = self.store.content(record.tenant, record.nonce)
        if content is None:
            raise NotFound("This answer's picture was not kept, or has been erased or dropped.")
        return content

    def erase(self, token: str, only_for: str | None) -> None:
        record = self._open(token, only_for)
        self._keeper.flush()
        if not self.store.erase(record.tenant, record.image):
            raise NotFound("This answer's picture was not kept, or has been erased or dropped.")

    def erase_all(self, tenant: str) -> None:
        self._keeper.flush()
        self.store.erase(tenant)

    def _change(
        self, tenant: str, ids: Sequence[str], chosen: ColumnElement[bool], **changes: Any
    ) -> int:
        nonces = [self._open(token, tenant, named=True).nonce for token in ids]
        own = update(kept).filter_by(tenant=tenant).where(kept.c.nonce.in_(nonces))
        self.catch_up()
        with self.store.database.transaction() as connection:
            return connection.execute(own.where(chosen).values(changes)).rowcount

    def _open(self, token: str, only_for: str | None, *, named: bool = False) -> PredictionRecord:
        try:
            record = self._signer.open(token)
        except InvalidId as error:
            raise error if named else NotFound(str(error)) from None
        if only_for not in (None, record.tenant):
            raise Forbidden(f"This id is another tenant's, and the key acts for {only_for} alone.")
        return record

    def _item(self, row: AnyRow) -> ReviewItem:
        return ReviewItem(
            id=row.token,
            created_at=datetime.fromtimestamp(row.issued_at, UTC),
            decision="reject" if row.reason else "accept",
            reason=row.reason,
            audit=row.audit,
            answer=None if row.audit and row.status != "labelled" else row.answer,
            version=row.version,
            status=row.status,
            label=row.label,
            reference=self._signer.open(row.token).caller_reference,
        )
