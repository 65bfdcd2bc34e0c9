import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import Engine, event

from trustlora.errors import Conflict, InvalidInput
from trustlora.store.location import locate, name_of
from trustlora.store.opening import open_database
from trustlora.store.tables import metadata


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_the_migrations_build_the_tables_that_the_code_uses(kind, tmp_path, request):
    url = request.getfixturevalue("postgres").new_database() if kind == "postgres" else None
    with open_database(locate(tmp_path / "a?b%c", url)) as database, database.transaction() as sql:
        assert compare_metadata(MigrationContext.configure(sql), metadata) == []


def test_a_probe_leaves_no_connection_on_an_old_snapshot(tmp_path):
    cursors = []

    def keep(_connection, cursor, *_):
        cursors.append(cursor)  # As a profiler or a delayed garbage collection would.

    with open_database(tmp_path / "db") as database:
        event.listen(Engine, "after_cursor_execute", keep)
        try:
            database.probe()
        finally:
            event.remove(Engine, "after_cursor_execute", keep)
        with closing(sqlite3.connect(tmp_path / "db")) as other, other:
            other.execute("UPDATE alembic_version SET version_num = 'later'")
        with database.reading() as sql:
            assert sql.exec_driver_sql("SELECT * FROM alembic_version").scalar() == "later"
    assert cursors


def test_a_second_process_is_refused(tmp_path):
    with open_database(tmp_path / "db"), pytest.raises(Conflict, match="Another"):
        open_database(tmp_path / "db").__enter__()


def test_a_newer_releases_database_is_refused(tmp_path):
    with open_database(tmp_path / "db") as database, database.transaction() as sql:
        sql.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(InvalidInput, match="newer release"):
        open_database(tmp_path / "db").__enter__()


def test_a_damaged_database_is_named_and_left_alone(tmp_path):
    (tmp_path / "db").write_text("not a database" * 100)
    with pytest.raises(InvalidInput, match="db cannot be opened"):
        open_database(tmp_path / "db").__enter__()
    assert (tmp_path / "db").read_text() == "not a database" * 100


def test_a_url_must_name_a_sqlite_file_or_postgres(tmp_path):
    assert locate(tmp_path, f"sqlite:///{tmp_path}/other.db") == tmp_path / "other.db"
    for url in ("sqlite://", "nonsense", "mysql://user:secret@localhost/db"):
        with pytest.raises(InvalidInput, match="SQLite file") as refusal:
            locate(tmp_path, url)
        assert "secret" not in str(refusal.value)


def test_no_message_shows_a_password(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unused.getsockname()[1]}/db"
        for url in (f"u:secret@{place}", f"u@{place}?password=secret", f"u:a@secret@{place}"):
            with pytest.raises(InvalidInput, match=r"cannot be opened|%40") as refusal:
                open_database(locate(tmp_path, f"postgres://{url}")).__enter__()
            assert "secret" not in str(refusal.value)
    assert name_of(locate(tmp_path, "postgresql://u:secret@h/db")) == "postgresql://u:***@h/db"


_MIGRATE_WHEN_TOLD = """
import sys
from trustlora.store.location import locate
from trustlora.store.opening import open_database
print(flush=True)
sys.stdin.read()
with open_database(locate(None, sys.argv[1])):
    pass
"""


def test_processes_that_migrate_one_database_together_all_succeed(postgres):
    command = [sys.executable, "-c", _MIGRATE_WHEN_TOLD, postgres.new_database()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen(command, **pipes) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait(120) for process in processes] == [0] * 4
