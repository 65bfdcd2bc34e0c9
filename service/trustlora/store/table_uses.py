"""Stores when each background table was last used, so that unused ones can be deleted."""

from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import delete, select, tuple_

from trustlora.store.database import Database, upsert
from trustlora.store.tables import calibration_tables as tables
from trustlora.store.tables import table_uses as uses


def find_unused_tables(
    database: Database, in_use: Collection[tuple[str, str]], now: float, since: float
) -> dict[str, list[str]]:
    """Notes the tables that are in use, and returns the mixes, by images, unused `since` then.

    A table that has no note yet counts as used now. Those that others fall back on are left out.
    """
    stored = select(tables.c.images, tables.c.mix).where(~tables.c.is_fallback)
    with database.transaction() as connection:
        connection.execute(delete(uses).where(tuple_(uses.c.images, uses.c.mix).not_in(stored)))
        used_at = {(row.images, row.mix): row.used_at for row in connection.execute(select(uses))}
        unused, fresh = defaultdict(list), []
        for images, mix in connection.execute(stored).all():
            if (images, mix) in in_use or (images, mix) not in used_at:
                fresh.append({"images": images, "mix": mix, "used_at": now})
            elif used_at[images, mix] < since:
                unused[images].append(mix)
        if fresh:
            upsert(connection, uses, fresh)
    return unused
