"""Storage for tenants' API keys and rate limits, which the admin grants."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Literal

from sqlalchemy import delete, insert, select

from trustlora.store.changes import announce
from trustlora.store.database import Database
from trustlora.store.tables import keys, rate_limits

Scope = Literal["tenant", "predict", "review"]


@dataclass(frozen=True)
class Key:
    """The record of a tenant's API key. Only the digest of its secret is kept."""

    id: str
    tenant: str
    scope: Scope
    digest: str
    created_at: datetime
    name: str | None = None


class AccessStore:
    """The repository of API keys and rate limits. Each write is announced to other replicas."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def read(self, tenant: str | None = None) -> tuple[list[Key], dict[str, float]]:
        """The keys and rate limits of one tenant, or of all."""
        chosen = {} if tenant is None else {"tenant": tenant}
        with self._database.reading() as connection:
            rows = connection.execute(select(keys).filter_by(**chosen)).all()
            limits = connection.execute(select(rate_limits).filter_by(**chosen)).all()
        return (
            [Key(**r._asdict() | {"created_at": r.created_at.replace(tzinfo=UTC)}) for r in rows],
            {row.tenant: row.images_per_second for row in limits},
        )

    def add_key(self, key: Key) -> None:
        with self._database.transaction() as connection:
            connection.execute(insert(keys).values(asdict(key)))
            announce(connection, "access", [key.tenant])

    def delete_key(self, key: Key) -> None:
        with self._database.transaction() as connection:
            connection.execute(delete(keys).filter_by(id=key.id))
            announce(connection, "access", [key.tenant])

    def set_rate_limit(self, tenant: str, images_per_second: float | None) -> None:
        with self._database.transaction() as connection:
            connection.execute(delete(rate_limits).filter_by(tenant=tenant))
            if images_per_second is not None:
                row = {"tenant": tenant, "images_per_second": images_per_second}
                connection.execute(insert(rate_limits), row)
            announce(connection, "access", [tenant])
