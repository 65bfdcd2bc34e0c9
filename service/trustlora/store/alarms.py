"""Stores each tenant's alarms."""

from typing import Any

from sqlalchemy import select

from trustlora.store.changes import announce
from trustlora.store.database import Database, upsert
from trustlora.store.tables import alarms


class AlarmStore:
    """The tenants' alarms in the database, as one JSON object for each tenant that has had any."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def read(self, tenant: str | None = None) -> dict[str, dict[str, Any]]:
        """One tenant's, or everyone's."""
        chosen = {} if tenant is None else {"tenant": tenant}
        with self._database.reading() as connection:
            rows = connection.execute(select(alarms).filter_by(**chosen))
            return {row.tenant: row.content for row in rows}

    def write(self, tenant: str, content: dict[str, Any]) -> None:
        with self._database.transaction() as connection:
            upsert(connection, alarms, [{"tenant": tenant, "content": content}])
            announce(connection, "alarms", [tenant])
