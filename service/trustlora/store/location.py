"""Database locations, parsed from the settings and named for messages."""

from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from trustlora.errors import InvalidInput

Location = Path | URL
"""A SQLite file, or a PostgreSQL server."""

_POSTGRES = ("postgres", "postgresql", "postgresql+psycopg")


def locate(state_dir: Path, url: str | None) -> Location:
    """The database that `url` names, or without one, the SQLite file in `state_dir`."""
    if url is None:
        return (state_dir / "trustlora.db").resolve()
    try:
        parsed = make_url(url.strip())
    except (ArgumentError, ValueError):
        parsed = None
    if parsed and parsed.drivername in _POSTGRES:
        if "@" in (parsed.host or ""):  # Part of the password, which errors would then quote.
            raise InvalidInput("--database-url has an @ in its password. Write it as %40.")
        return parsed.set(drivername="postgresql+psycopg")
    if not parsed or parsed.drivername != "sqlite" or parsed.database in (None, "", ":memory:"):
        raise InvalidInput(
            "--database-url must name a SQLite file, as in sqlite:///state.db, or a PostgreSQL "
            "database, as in postgresql://user:password@host/name."
        )
    return Path(str(parsed.database)).resolve()


def name_of(location: Location) -> str:
    """A location's name that is safe to show.

    A URL loses its password, and its query, which may hold one.
    """
    if isinstance(location, Path):
        return str(location)
    return location.set(drivername="postgresql", query={}).render_as_string(hide_password=True)
