"""Connections to each kind of database, set up so that a commit is durable and no wait endless."""

from typing import Any

from sqlalchemy import URL, Engine, QueuePool, create_engine, event
from sqlalchemy.exc import ArgumentError

from trustlora.errors import InvalidInput
from trustlora.store.location import SEVERAL_HOSTS
from trustlora.store.sqlite_file import SqliteFile

# A server that vanishes without closing its connections is noticed within seconds.
_LIBPQ_DEFAULTS = {
    "application_name": "trustlora",
    # Otherwise a SQL_ASCII database hands back its text as bytes.
    "client_encoding": "utf8",
    "connect_timeout": "3",
    "keepalives_idle": "3",
    "keepalives_interval": "1",
    "keepalives_count": "3",
    "tcp_user_timeout": "6000",
}
_POSTGRES_SESSION = """
    SET timezone = 'UTC';
    SET lock_timeout = '10s';
    SET idle_in_transaction_session_timeout = '60s';
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off'
"""


def connect(location: SqliteFile | URL) -> Engine:
    """A SQLAlchemy engine for a SQLite file or a PostgreSQL server."""
    # Parameters are hidden, since errors would otherwise quote secrets and whole adapters.
    if isinstance(location, SqliteFile):
        return create_engine(
            "sqlite://", creator=location.connect, poolclass=QueuePool, hide_parameters=True
        )
    defaults, hosts = _LIBPQ_DEFAULTS, location.normalized_query.get("host", ())
    if "," in ",".join(hosts):
        # libpq would take the first that answers, even a standby.
        defaults = defaults | {"target_session_attrs": "read-write"}
    url = location.set(query=defaults | dict(location.query))
    try:
        engine = create_engine(url, hide_parameters=True, pool_pre_ping=True, pool_timeout=10)
    except ImportError:
        raise InvalidInput("PostgreSQL needs the `postgres` extra. Install that.") from None
    except ArgumentError as error:
        raise InvalidInput(f"--database-url is not like {SEVERAL_HOSTS}: {error}.") from None
    event.listen(engine, "connect", _set_up_postgres)
    return engine


def _set_up_postgres(connection: Any, _: object) -> None:
    connection.execute(_POSTGRES_SESSION)
    connection.commit()
