"""Storage for the counts of each tenant's answers, by period."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sqlalchemy import delete, select

from trustlora.store.database import Database, upsert
from trustlora.store.tables import activity


@dataclass(frozen=True)
class Period:
    """The key of one row of counts: a tenant, a span of time, and the process that counted."""

    tenant: str
    step: int
    """The period's length in seconds."""
    start: int
    writer: str


class ActivityStore:
    """The repository of answer counts. Each process writes its own rows, which readers sum."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def write(
        self, counts: Mapping[Period, Mapping[str, float]], oldest: Mapping[int, int]
    ) -> None:
        """Stores `counts`, and deletes old periods.

        `oldest` is, for each step, the start of the first period to keep.
        """
        rows = [vars(period) | {"counts": own} for period, own in counts.items()]
        with self._database.transaction() as connection:
            upsert(connection, activity, rows)
            for step, start in oldest.items():
                is_old = activity.c.step == step, activity.c.start < start
                connection.execute(delete(activity).where(*is_old))

    def forget(self, tenant: str, writer: str) -> None:
        with self._database.transaction() as connection:
            connection.execute(delete(activity).filter_by(tenant=tenant, writer=writer))

    def read(
        self, tenants: Collection[str], step: int, since: int
    ) -> dict[Period, dict[str, float]]:
        query = select(activity).where(
            activity.c.tenant.in_(tenants), activity.c.step == step, activity.c.start >= since
        )
        with self._database.reading() as connection:
            rows = connection.execute(query)
            return {Period(row.tenant, step, row.start, row.writer): row.counts for row in rows}
