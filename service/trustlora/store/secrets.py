"""Storage for the secrets that every process on a database shares."""

from secrets import token_bytes

from sqlalchemy import insert, select

from trustlora.store.database import Database
from trustlora.store.tables import secrets


def shared_secret(database: Database, name: str) -> bytes:
    """The 32 random bytes that are stored under `name`. They are made on first use."""
    with database.transaction() as connection:
        value = connection.scalar(select(secrets.c.value).where(secrets.c.name == name))
        if value is None:
            value = token_bytes(32)
            connection.execute(insert(secrets).values(name=name, value=value))
    return value
