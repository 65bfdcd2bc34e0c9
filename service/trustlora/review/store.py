"""Stores kept pictures, within each tenant's quota, and erases them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    bindparam,
    case,
    delete,
    false,
    func,
    insert,
    select,
    update,
)

from trustlora.feedback.label_store import label_kept_pictures
from trustlora.settings import Settings
from trustlora.store.database import AnyRow, Database, upsert
from trustlora.store.tables import feedback, kept_totals, training_thumbnails
from trustlora.store.tables import kept_files as files
from trustlora.store.tables import kept_pictures as kept

Status = Literal["open", "skipped", "labelled", "erased"]

# Of one picture in the queue at once, so that a stuck camera pushes nothing else out. Audited ones
# are counted apart, or a rejected picture would be the less likely to be in the audit's sample.
_MOST_COPIES = 3
_ROWS_AT_ONCE = 500
_UNLABELLED = ("open", "skipped")

WITH_FILE = (kept.c.tenant == files.c.tenant) & (kept.c.nonce == files.c.nonce)


class NewPicture(NamedTuple):
    """An answer to keep: its rows for `kept_pictures` and `kept_files`."""

    facts: dict[str, Any]
    file: dict[str, Any]


class Totals(NamedTuple):
    """What a tenant keeps now, and how many pictures were ever dropped to make room."""

    pictures: int = 0
    size: int = 0
    dropped: int = 0


class PictureStore:
    """The kept pictures in the database."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self.database = database
        self._settings = settings

    def add(self, tenant: str, pictures: Sequence[NewPicture]) -> Counter[str]:
        """Keeps pictures. Returns how many were `kept` or `repeated`, and how many `evicted`."""
        with self.database.transaction() as connection:
            new = _without_repeats(connection, tenant, pictures)
            if new:
                connection.execute(insert(kept), [own.facts for own in new])
                connection.execute(insert(files), [own.file for own in new])
                nonces = feedback.c.nonce.in_([own.facts["nonce"] for own in new])
                early = select(feedback).filter_by(tenant=tenant).where(nonces)
                if labels := connection.execute(early).mappings().all():
                    label_kept_pictures(connection, labels)
            repeats = len(pictures) - len(new)
            added = Totals(len(new), sum(own.facts["size"] for own in new), repeats)
            evicted = self._make_room(connection, tenant, _count(connection, tenant, added))
        return Counter(kept=len(new), repeated=repeats, evicted=evicted)

    def totals(self, tenant: str) -> Totals:
        with self.database.reading() as connection:
            return _totals(connection, tenant)

    def content(self, tenant: str, nonce: str) -> bytes | None:
        with self.database.reading() as connection:
            return connection.scalar(select(files.c.content).filter_by(tenant=tenant, nonce=nonce))

    def erase(self, tenant: str, image: int | None = None) -> int:
        """Erases one picture with its kept copies, or all of a tenant's. Returns how many files.

        An audited one leaves a blank row, so that no certificate gains by its absence.
        """
        own: dict[str, object] = {"tenant": tenant} | ({} if image is None else {"image": image})
        query = select(kept.c.nonce, kept.c.size, kept.c.status).filter_by(**own)
        with self.database.transaction() as connection:
            rows = connection.execute(query.where(kept.c.status != "erased")).all()
            _delete_files(connection, tenant, rows)
            connection.execute(delete(training_thumbnails).filter_by(**own))
            anonymous = update(feedback).filter_by(**own).values(token=None, caller_reference=None)
            connection.execute(anonymous.where(feedback.c.caller_reference.is_not(None)))
            gone = delete(kept).filter_by(**own)
            connection.execute(gone if image is None else gone.where(~kept.c.audit))
            blank = dict.fromkeys(("token", "answer", "label", "reviewer"))
            connection.execute(
                update(kept).filter_by(**own).values(status="erased", size=0, **blank)
            )
        return len(rows)

    def expire(self, before: float) -> int:
        """Deletes the pictures of older answers, and returns how many."""
        with self.database.reading() as connection:
            tenants = connection.scalars(select(kept_totals.c.tenant)).all()
        count = 0
        for tenant in tenants:
            while True:
                with self.database.reading() as connection:
                    if not _oldest(connection, tenant, kept.c.issued_at < before):
                        break
                with self.database.transaction() as connection:
                    rows = _oldest(connection, tenant, kept.c.issued_at < before)
                    _delete(connection, tenant, rows)
                count += len(rows)
        return count

    def _make_room(self, connection: Connection, tenant: str, totals: Totals) -> int:
        """Drops unlabelled rejected pictures, the oldest first, and only then any others.

        Audited ones go strictly by age, so those that remain are still a random sample.
        """
        pictures = totals.pictures - self._settings.max_kept_images
        size, evicted = totals.size - self._settings.max_kept_bytes, 0
        spare = [(kept.c.audit == false(), kept.c.status == status) for status in _UNLABELLED]
        for kinds in (spare, [()]):
            while pictures > 0 or size > 0:
                found = (row for kind in kinds for row in _oldest(connection, tenant, *kind))
                leaving = []
                for row in sorted(found, key=lambda row: row.issued_at)[:_ROWS_AT_ONCE]:
                    if pictures > 0 or size > 0:
                        leaving.append(row)
                        pictures, size = pictures - (row.status != "erased"), size - row.size
                if not leaving:
                    break
                _delete(connection, tenant, leaving)
                evicted += sum(row.status != "erased" for row in leaving)
        if evicted:
            _count(connection, tenant, Totals(dropped=evicted))
        return evicted


def _without_repeats(
    connection: Connection, tenant: str, pictures: Sequence[NewPicture]
) -> list[NewPicture]:
    kind = kept.c.image, kept.c.audit
    is_waiting = func.sum(case((kept.c.status.in_(_UNLABELLED), 1), else_=0))
    query = select(*kind, is_waiting).filter_by(tenant=tenant).group_by(*kind)
    rows = connection.execute(query.where(kept.c.image.in_({p.facts["image"] for p in pictures})))
    waiting, new = Counter({(row[0], row[1]): row[2] for row in rows}), []
    for picture in pictures:
        waiting[key := (picture.facts["image"], picture.facts["audit"])] += 1
        if waiting[key] <= _MOST_COPIES:
            new.append(picture)
    return new


def _oldest(connection: Connection, tenant: str, *chosen: ColumnElement[bool]) -> Sequence[AnyRow]:
    query = select(kept.c.nonce, kept.c.size, kept.c.status, kept.c.issued_at)
    own = query.filter_by(tenant=tenant).where(*chosen)
    return connection.execute(own.order_by(kept.c.issued_at).limit(_ROWS_AT_ONCE)).all()


def _delete(connection: Connection, tenant: str, rows: Sequence[AnyRow]) -> None:
    _delete_files(connection, tenant, [row for row in rows if row.status != "erased"])
    nonces = [row.nonce for row in rows]
    connection.execute(delete(kept).filter_by(tenant=tenant).where(kept.c.nonce.in_(nonces)))


def _delete_files(connection: Connection, tenant: str, rows: Sequence[AnyRow]) -> None:
    if rows:
        own = delete(files).filter_by(tenant=tenant).where(files.c.nonce == bindparam("own"))
        connection.execute(own, [{"own": row.nonce} for row in rows])
        _count(connection, tenant, Totals(-len(rows), -sum(row.size for row in rows)))


def _totals(connection: Connection, tenant: str) -> Totals:
    query = select(*(kept_totals.c[name] for name in Totals._fields)).filter_by(tenant=tenant)
    return Totals(*connection.execute(query).first() or ())


def _count(connection: Connection, tenant: str, change: Totals) -> Totals:
    totals = Totals(*map(sum, zip(_totals(connection, tenant), change, strict=True)))
    upsert(connection, kept_totals, [{"tenant": tenant} | totals._asdict()])
    return totals
