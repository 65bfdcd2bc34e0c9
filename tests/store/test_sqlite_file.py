"""The SQLite state is deleted, moved or replaced beside a running service."""

import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.pictures import samples
from tests.support.running import assert_refused, eventually, run_cli, serving
from trustlora.errors import Unavailable
from trustlora.store.copies import back_up
from trustlora.store.opening import open_database
from trustlora.store.secrets import shared_secret
from trustlora.store.sqlite_file import SqliteFile

IMAGES = samples(1)
UP = ("trustlora_database_up",)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state/trustlora.db"


def column(file, query):
    with closing(sqlite3.connect(file)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return {value for (value,) in database.execute(query)}


def tenants_in(file):
    return column(file, "SELECT tenant FROM tenant_revisions")


def secrets_in(file):
    return column(file, "SELECT name FROM secrets")


def elsewhere(function, *paths):
    """Runs a function of shutil in another process. Here it would drop SQLite's locks."""
    code = f"import shutil, sys; shutil.{function}(*sys.argv[1:])"
    subprocess.run([sys.executable, "-S", "-c", code, *paths], check=True)


def assert_is_down(client, *words):
    assert_refused(client.put("/v1/tenants/lost", json={}), 503, *words)
    eventually(lambda: client.series()[UP] == 0)
    assert_refused(client.post("/v1/tenants/default/keys"), 503, *words)
    assert client.get("/v1/tenants/lost").status_code == 404
    assert client.predict(*IMAGES)["results"]
    assert client.get("/healthz").is_success


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm", ".lock"])
def test_a_deleted_file_stops_writes_and_is_not_made_again(model_folder, file, suffix):
    deleted = Path(f"{file}{suffix}")
    with serving(model_folder, file.parent) as client:
        client.policy("shop")
        deleted.unlink()
        assert_is_down(client, f"{deleted.name} was deleted", "restart")
    assert not deleted.exists()
    if suffix:
        assert tenants_in(file) == {"default", "shop"}


@pytest.mark.parametrize("name", ["state", "state/trustlora.db", "state/trustlora.db-wal"])
def test_writes_go_on_once_what_was_moved_is_back(model_folder, file, tmp_path, name):
    with serving(model_folder, file.parent) as client:
        client.policy("before")
        away = (tmp_path / name).rename(tmp_path / "away")
        assert_is_down(client, "moved", "Put the original back")
        away.rename(tmp_path / name)
        eventually(lambda: client.series()[UP] == 1)
        client.policy("after")
    assert tenants_in(file) == {"default", "before", "after"}


def test_a_file_that_is_carried_off_alone_has_every_write(model_folder, file, tmp_path):
    with serving(model_folder, file.parent) as client:
        client.policy("shop")
        file.rename(tmp_path / "away.db")
    assert tenants_in(tmp_path / "away.db") == {"default", "shop"}


@pytest.mark.parametrize("origin", ["backup", "plain copy"])
@pytest.mark.parametrize(("how", "cause"), [("move", "replaced"), ("copyfile", "overwritten")])
def test_a_file_that_takes_its_place_is_left_as_it_came(
    model_folder, file, tmp_path, origin, how, cause
):
    other = tmp_path / "other.db"
    with serving(model_folder, file.parent) as client:
        client.policy("early")
        if origin == "backup":
            back_up(file, other)
        else:
            elsewhere("copyfile", file, other)
        client.policy("late")
        content = other.read_bytes()
        elsewhere(how, other, file)
        assert_is_down(client, f"trustlora.db was {cause}")
    assert file.read_bytes() == content
    assert tenants_in(file) == {"default", "early"}


def test_a_restore_beside_a_service_gets_none_of_its_writes(model_folder, file, tmp_path):
    restore = ("restore", tmp_path / "backup", "--state-dir", file.parent)
    with serving(model_folder, file.parent) as client:
        client.policy("early")
        assert run_cli("backup", *restore[1:]).code == 0
        client.policy("late")
        file.unlink()
        assert "Another trustlora" in run_cli(*restore).err
        shutil.rmtree(file.parent)
        assert run_cli(*restore).code == 0
        eventually(lambda: "was replaced" in client.put("/v1/tenants/lost", json={}).text)
        assert_is_down(client, "trustlora.db was replaced")
    assert tenants_in(file) == {"default", "early"}


def test_a_service_that_stops_leaves_its_successors_files(model_folder, file):
    first = serving(model_folder, file.parent)
    client = first.__enter__()
    try:
        file.unlink()
        Path(f"{file}.lock").unlink()
        with open_database(file) as successor:
            shared_secret(successor, "one")
            assert_is_down(client, "replaced")
            first.__exit__(None, None, None)
            shared_secret(successor, "two")
    finally:
        first.__exit__(None, None, None)
    assert secrets_in(file) == {"one", "two"}


@pytest.mark.parametrize("exclusive", [True, False])
def test_a_write_is_checked_without_a_probe(file, tmp_path, exclusive):
    def write_while_it_moves(database):
        with database.transaction() as connection:
            connection.exec_driver_sql("INSERT INTO secrets VALUES ('lost', x'00')")
            file.rename(tmp_path / "away.db")

    with open_database(file, exclusive=exclusive) as database:
        with pytest.raises(Unavailable, match=r"moved while in use\. Nothing changed"):
            write_while_it_moves(database)
        (tmp_path / "away.db").rename(file)
    assert secrets_in(file) == set()


@pytest.mark.parametrize("how", ["move", "copyfile"])
def test_a_log_that_a_long_read_held_back_never_reaches_another_file(file, tmp_path, how):
    with open_database(tmp_path / "other.db") as other:
        shared_secret(other, "theirs")
    content = (tmp_path / "other.db").read_bytes()
    with open_database(file) as database, database.reading() as connection:
        connection.exec_driver_sql("SELECT * FROM secrets").all()
        started = time.monotonic()
        shared_secret(database, "ours")
        assert time.monotonic() - started < 4  # It does not wait for the read to end.
        elsewhere(how, tmp_path / "other.db", file)
    assert file.read_bytes() == content
    assert secrets_in(file) == {"theirs"}
    assert len(list(file.parent.glob("*-wal.orphaned-*"))) == 1


def test_a_stamp_that_is_read_half_written_is_not_taken_for_another_file(file, monkeypatch):
    real, reads = SqliteFile._stamp_in_file, []

    def torn_unless_checkpoints_wait(own):
        reads.append(own._checkpoint_lock.locked())
        return real(own) if reads[-1] else real(own) ^ 0xFF

    with open_database(file) as database:
        monkeypatch.setattr(SqliteFile, "_stamp_in_file", torn_unless_checkpoints_wait)
        shared_secret(database, "ours")
    assert reads[:2] == [False, True]
    assert secrets_in(file) == {"ours"}


def test_another_process_may_write_but_a_backup_from_before_that_is_noticed(file, tmp_path):
    with open_database(file) as database:
        back_up(file, tmp_path / "backup")
        with open_database(file, exclusive=False) as command:
            secret = shared_secret(command, "theirs")
        with database.reading() as connection:
            assert connection.exec_driver_sql("SELECT value FROM secrets").scalar() == secret
        elsewhere("copyfile", tmp_path / "backup", file)
        with pytest.raises(Unavailable, match="overwritten"):
            shared_secret(database, "ours")
