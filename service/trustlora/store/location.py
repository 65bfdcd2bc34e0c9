"""Database locations, parsed from the settings and named for messages."""

import re
from pathlib import Path
from urllib.parse import unquote

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from trustlora.errors import InvalidInput

Location = Path | URL
"""A SQLite file, or a PostgreSQL server."""

_POSTGRES = ("postgres", "postgresql", "postgresql+psycopg")
SEVERAL_HOSTS = "postgresql://user:password@one:5432,two:5432/name"
_URL_PARTS = re.compile(r"(postgres[\w+]*://(?:[^:/]*(?::[^@]*)?@)?)([^/?]*)(.*)")
_HOST_AND_PORT = re.compile(r"\[?(.*?)\]?(?::(\d*))?")


def locate(state_dir: Path, url: str | None) -> Location:
    """The database that `url` names, or without one, the SQLite file in `state_dir`."""
    if url is None:
        return (state_dir / "trustlora.db").resolve()
    try:
        parsed = _parse(url.strip())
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


def _parse(url: str) -> URL:
    """Parses a URL, with the hosts that only libpq reads: a list, or a socket's escaped folder."""
    parts = _URL_PARTS.fullmatch(url)
    if not parts or "@" in parts[2] or not {",", "%"} & set(parts[2]):
        return make_url(url)
    matches = filter(None, map(_HOST_AND_PORT.fullmatch, parts[2].split(",")))
    hosts, ports = zip(*(match.groups("") for match in matches), strict=True)
    places = {"host": unquote(",".join(hosts))} | ({"port": ",".join(ports)} if any(ports) else {})
    parsed = make_url(parts[1] + parts[3])
    return parsed.set(query=places | dict(parsed.query))


def name_of(location: Location) -> str:
    """A location's name that is safe to show.

    A URL loses its password, and its query, which may hold one.
    """
    if isinstance(location, Path):
        return str(location)
    hosts = ",".join(location.normalized_query.get("host", ())) or None
    shown = location.set(drivername="postgresql", host=hosts, query={})
    return shown.render_as_string(hide_password=True)
