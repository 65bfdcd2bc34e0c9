"""The `trustlora backup` and `trustlora restore` commands."""

from pathlib import Path
from typing import Annotated

import typer

from trustlora.cli.options import DatabaseUrl, StateDir, database_at, existing_database
from trustlora.cli.output import say

_File = Annotated[Path, typer.Argument(help="The backup, a SQLite file.", show_default=False)]


def backup(file: _File, state_dir: StateDir = None, database_url: DatabaseUrl = None) -> None:
    """Copy a service's whole state to a file. The service may be running."""
    from trustlora.store import copies

    copies.back_up(existing_database(state_dir, database_url), file)
    say(f"Wrote {file}. It holds the secret that signs ids, so keep it private.")


def restore(file: _File, state_dir: StateDir = None, database_url: DatabaseUrl = None) -> None:
    """Fill a new database from a backup. Either may be SQLite's or PostgreSQL's."""
    from trustlora.store import copies
    from trustlora.store.location import name_of

    copies.restore(file, target := database_at(state_dir, database_url))
    say(f"Restored {file} into {name_of(target)}.")
