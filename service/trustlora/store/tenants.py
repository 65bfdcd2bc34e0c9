"""Stores tenants as a log of policy revisions, and of the other events that affected them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Row, delete, func, insert, literal, select, tuple_, union_all

from trustlora.store import tables
from trustlora.store.calibrations import forget_tenant
from trustlora.store.changes import announce
from trustlora.store.database import Database
from trustlora.store.tables import tenant_events as events
from trustlora.store.tables import tenant_revisions as log

RECALIBRATE = "recalibrate"
_DELETED_WITH_A_TENANT = (
    *(tables.feedback, tables.recalibration_tries, tables.activity, tables.keys),
    *(tables.rate_limits, tables.alarms, tables.shadow_answers, events),
    *(tables.kept_pictures, tables.kept_files, tables.kept_totals),
    *(tables.training_thumbnails, tables.certificate_tests),
)

Position = tuple[int, int]
"""An entry's place in a tenant's history: its revision, and its `number`."""


@dataclass(frozen=True)
class Author:
    """What was done, why, and with which key."""

    action: str
    cause: str | None = None
    key: str | None = None


@dataclass(frozen=True)
class Revision:
    """An entry of a tenant's history: a revision of its policy, or an event under one."""

    tenant: str
    revision: int
    created_at: datetime
    key: str | None
    action: str
    policy: dict[str, Any]
    cause: str | None
    impact: dict[str, Any] | None
    number: int = 0
    """0 for the revision itself. Events' numbers rise with time."""


class TenantStore:
    """The tenants in the database. A tenant is its last revision."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.transaction = database.transaction

    def append(
        self,
        tenant: str,
        policy: dict[str, Any] | None,
        author: Author,
        impact: dict[str, Any] | None = None,
    ) -> int:
        """Stores a revision, and returns its number. No policy deletes the tenant.

        Numbers go on after a deletion, so no old ETag matches a new tenant of that name.
        """
        with self._database.transaction() as connection:
            last = connection.scalar(select(func.max(log.c.revision)).where(log.c.tenant == tenant))
            revision = (last or 0) + 1
            row = {"tenant": tenant, "revision": revision, "created_at": datetime.now(UTC)}
            connection.execute(
                insert(log), row | asdict(author) | {"policy": policy, "impact": impact}
            )
            if policy is None:
                forget_tenant(connection, tenant)
                for table in _DELETED_WITH_A_TENANT:
                    connection.execute(delete(table).filter_by(tenant=tenant))
                announce(connection, "access", [tenant])
            announce(connection, "tenant", [tenant])
        return revision

    def add_event(self, author: Author, impacts: Mapping[tuple[str, int], dict[str, Any]]) -> None:
        """Records a change that left policies as they were. `impacts` is by tenant and revision."""
        with self._database.transaction() as connection:
            number = (connection.scalar(select(func.max(events.c.number))) or 0) + 1
            shared = asdict(author) | {"number": number, "created_at": datetime.now(UTC)}
            rows = [
                shared | {"tenant": tenant, "revision": revision, "impact": impact}
                for (tenant, revision), impact in impacts.items()
            ]
            if rows:
                connection.execute(insert(events), rows)

    def current(self, tenant: str | None = None) -> list[tuple[Revision, int]]:
        """One tenant's last revision or everyone's, each with its first since any deletion."""
        latest = select(log.c.tenant, func.max(log.c.revision)).group_by(log.c.tenant)
        latest = latest if tenant is None else latest.where(log.c.tenant == tenant)
        query = select(log).where(
            tuple_(log.c.tenant, log.c.revision).in_(latest), log.c.policy.is_not(None)
        )
        with self._database.reading() as connection:
            deleted = {r[0]: r[1] for r in connection.execute(latest.where(log.c.policy.is_(None)))}
            return [(_revision(r), deleted.get(r.tenant, 0) + 1) for r in connection.execute(query)]

    def last_policy_action(self, tenant: str) -> str | None:
        """The action that last set a tenant's policy."""
        query = select(log.c.action).where(log.c.tenant == tenant, log.c.action != RECALIBRATE)
        with self._database.reading() as connection:
            return connection.scalar(query.order_by(log.c.revision.desc()).limit(1))

    def history(
        self,
        tenant: str,
        limit: int | None = None,
        after: Position | None = None,
        *,
        newest_first: bool = False,
    ) -> list[Revision]:
        """A tenant's revisions and events, with none from an earlier tenant of the same name."""
        own = log.c.tenant == tenant
        deleted = select(func.coalesce(func.max(log.c.revision), 0)).where(
            own, log.c.policy.is_(None)
        )
        is_under = (events.c.tenant == log.c.tenant) & (events.c.revision == log.c.revision)
        as_revisions = [events.c.get(column.name, column) for column in log.c]
        entries = union_all(
            select(log, literal(0).label("number")).where(own),
            select(*as_revisions, events.c.number).join_from(events, log, is_under).where(own),
        ).subquery()
        order = entries.c.revision, entries.c.number
        query = select(entries).where(entries.c.revision > deleted.scalar_subquery())
        if after:
            query = query.where(tuple_(*order) < after if newest_first else tuple_(*order) > after)
        query = query.order_by(*(column.desc() if newest_first else column for column in order))
        with self._database.reading() as connection:
            return list(map(_revision, connection.execute(query.limit(limit))))

    def prune(self, before: datetime) -> int:
        """Deletes older history, and returns how many entries. What defines a tenant stays."""
        sets_policy = log.c.policy.is_not(None), log.c.action != RECALIBRATE
        latest = select(log.c.tenant, func.max(log.c.revision)).group_by(log.c.tenant)
        needed = latest, latest.where(*sets_policy), select(events.c.tenant, events.c.revision)
        is_spare = [tuple_(log.c.tenant, log.c.revision).not_in(query) for query in needed]
        with self._database.transaction() as connection:
            count = connection.execute(delete(events).where(events.c.created_at < before)).rowcount
            old = delete(log).where(log.c.created_at < before, log.c.policy.is_not(None), *is_spare)
            return count + connection.execute(old).rowcount


def _revision(row: Row[Any]) -> Revision:
    return Revision(**row._asdict() | {"created_at": row.created_at.replace(tzinfo=UTC)})
