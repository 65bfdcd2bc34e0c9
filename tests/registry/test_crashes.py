"""A crash during an upload or a promotion leaves one whole version live."""

import itertools
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from io import BytesIO

from sqlalchemy import event

from tests.support.pictures import samples
from tests.support.running import serving, serving_process
from tests.support.versions import zipped
from trustlora.store.location import locate
from trustlora.store.model_files import ModelFileStore
from trustlora.store.models import ModelStore
from trustlora.store.opening import open_database
from trustlora.tenants.impact import WriteContext


def test_the_files_at_any_statement_hold_a_whole_live_version(model_folder, good_version, tmp_path):
    """A copy of SQLite's files is what a SIGKILL at that moment would leave."""
    copies, numbers = [], itertools.count()

    def copy_state(connection, cursor, statement, *_):
        if not statement.startswith("SELECT"):
            copies.append(shutil.copytree(tmp_path / "state", tmp_path / str(next(numbers))))

    with serving(model_folder, tmp_path / "state") as client:
        models, engine = client.service.models, client.service.database._engine
        event.listen(engine, "after_cursor_execute", copy_state)
        models.upload("default", BytesIO(zipped(good_version)), WriteContext())
        models.promote("default", 2, WriteContext(), force=False)
        client.policy("later")
        event.remove(engine, "after_cursor_execute", copy_state)
    states = set()
    for copy in copies:
        with open_database(locate(copy, None)) as database:
            (model,), _ = ModelStore(database).read()
            files = ModelFileStore(database)
            assert not any(files.damaged(own.files) for own in model.versions.values())
        with closing(sqlite3.connect(copy / "trustlora.db")) as plain:
            (entries,) = plain.execute("SELECT count(*) FROM tenant_events").fetchone()
        states.add((model.live, tuple(model.versions), entries))
    assert states == {(1, (1,), 0), (1, (1, 2), 0), (2, (1, 2), 1)}


def test_a_process_killed_during_an_upload_or_a_promotion_starts_again(
    model_folder, good_version, tmp_path
):
    def count(table):
        with closing(sqlite3.connect(tmp_path / "trustlora.db")) as database:
            return database.execute(f"SELECT count(*) FROM {table}").fetchone()

    def kill_once_it_writes(table, write):
        with serving_process(tmp_path, "--model", model_folder) as (process, client, _):
            before = count(table)
            with ThreadPoolExecutor() as pool:
                writing = pool.submit(write, client)
                while count(table) == before:
                    assert not wait([writing], 0.002).done or count(table) != before
                process.kill()

    kill_once_it_writes("model_chunks", lambda client: client.push(good_version))
    with serving(model_folder, tmp_path) as client:
        assert client.predict(*samples(2))["version"] == 1
        number = client.push(good_version)["version"]
        client.policy("odd", alpha=0.25, allow_estimate=True)
    kill_once_it_writes("calibration_tables", lambda client: client.promote(number))
    with serving(model_folder, tmp_path) as client:
        assert client.predict(*samples(2))["version"] in (1, number)
        assert client.promote(number)["live"] == number
