"""Storage for tenants' policies, as a log of revisions."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, select, tuple_

from trustlora.store.calibrations import forget_tenant
from trustlora.store.changes import announce
from trustlora.store.database import Database
from trustlora.store.tables import activity, feedback, keys, rate_limits, recalibration_tries
from trustlora.store.tables import tenant_revisions as log


@dataclass(frozen=True)
class Revision:
    """One entry in a tenant's history: its policy, and when, how and by which key it was set."""

    tenant: str
    revision: int
    created_at: datetime
    key: str | None
    action: str
    policy: dict[str, Any]


class TenantStore:
    """The repository of tenants' policies: an append-only log, whose last revision is in force."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def append(
        self,
        tenant: str,
        policy: dict[str, Any] | None,
        action: str,
        key: str | None,
        along: Callable[[Connection], None] = lambda _: None,
    ) -> int:
        """Adds a revision and returns its number. A `policy` of None deletes the tenant.

        Numbers go on after a deletion, so no old ETag matches a new tenant of that name. `along`
        writes what must be stored with the revision or not at all.
        """
        with self._database.transaction() as connection:
            last = connection.scalar(select(func.max(log.c.revision)).where(log.c.tenant == tenant))
            revision = (last or 0) + 1
            row = {"tenant": tenant, "revision": revision, "created_at": datetime.now(UTC)}
            connection.execute(insert(log).values(**row, key=key, action=action, policy=policy))
            if policy is None:
                forget_tenant(connection, tenant)
                for table in (feedback, recalibration_tries, activity, keys, rate_limits):
                    connection.execute(delete(table).filter_by(tenant=tenant))
                announce(connection, "access", [tenant])
            along(connection)
            announce(connection, "tenant", [tenant])
        return revision

    def current(self, tenant: str | None = None) -> list[tuple[Revision, int]]:
        """One or every tenant's last revision, and the number of its first since any deletion."""
        latest = select(log.c.tenant, func.max(log.c.revision)).group_by(log.c.tenant)
        latest = latest if tenant is None else latest.where(log.c.tenant == tenant)
        query = select(log).where(
            tuple_(log.c.tenant, log.c.revision).in_(latest), log.c.policy.is_not(None)
        )
        with self._database.reading() as connection:
            deleted = {r[0]: r[1] for r in connection.execute(latest.where(log.c.policy.is_(None)))}
            return [(_revision(r), deleted.get(r.tenant, 0) + 1) for r in connection.execute(query)]

    def history(self, tenant: str, most: int | None = None) -> list[Revision]:
        """A tenant's last `most` revisions, oldest first.

        None are from an earlier tenant of the same name.
        """
        own = log.c.tenant == tenant
        deleted = select(func.max(log.c.revision)).where(own, log.c.policy.is_(None))
        with self._database.reading() as connection:
            since = connection.scalar(deleted) or 0
            query = select(log).where(own, log.c.revision > since).order_by(log.c.revision.desc())
            return [_revision(row) for row in connection.execute(query.limit(most))][::-1]


def _revision(row: Row[Any]) -> Revision:
    return Revision(**row._asdict() | {"created_at": row.created_at.replace(tzinfo=UTC)})
