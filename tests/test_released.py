"""What an earlier release stored opens whole, and gives the replies that it gave then.

Each folder under released/ was written by the release that it is named for. Never rewrite one.
"""

import base64
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.running import bearer, run_cli, serving
from trustlora.store.copies import _copy_rows
from trustlora.store.location import locate
from trustlora.store.opening import open_database

RELEASED = Path(__file__).with_name("released")
RELEASES = sorted(RELEASED.iterdir())


def assert_contains(now, then):
    """Replies may gain fields."""
    if isinstance(then, dict):
        for key in then:
            assert_contains(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_contains(*pair)
    else:
        assert now == (pytest.approx(then, abs=2e-3) if isinstance(then, float) else then)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    folder = shutil.copytree(request.param, tmp_path / "release")
    with closing(sqlite3.connect(folder / "trustlora.db")) as database:
        database.executescript((folder / "database.sql").read_text())
    return folder


def assert_same_replies(client, release):
    recorded = json.loads((release / "replies.json").read_text())
    for path, reply in recorded["get"].items():
        assert_contains(client.get(path).json(), reply)
    images = list(map(base64.b64decode, recorded["images"]))
    for tenant, reply in recorded["predict"].items():
        assert_contains(client.predict(*images, tenant=tenant), reply)
    for key, reply in recorded.get("whoami", {}).items():
        assert_contains(client.get("/v1/whoami", headers=bearer(key)).json(), reply)
    if feedback := recorded.get("feedback"):
        given = client.post("/v1/feedback", json={"items": feedback["items"]})
        assert_contains(given.json(), feedback["reply"])


def test_its_model_and_database_give_the_same_replies(release):
    with serving(release / "model", release, keep_images_days=1e6) as client:
        assert_same_replies(client, release)


def test_checking_it_migrates_nothing_and_calibrating_it_keeps_its_uploads(release, dataset):
    before = (release / "trustlora.db").read_bytes()
    assert run_cli("check", release / "model", "--state-dir", release).code == 0
    assert (release / "trustlora.db").read_bytes() == before
    images = ("--data", dataset / "data", "--unknown", dataset / "unknown", "--alpha-step", 1)
    assert run_cli("calibrate", release / "model", *images).code == 0
    with serving(release / "model", release) as client:
        assert client.settled("dark")["calibration"] == "certified"


@pytest.mark.parametrize("release", [RELEASED / "database-4"], indirect=True)
@pytest.mark.parametrize("kind", ["SQLite", "PostgreSQL"])
def test_a_state_from_before_versions_opens_as_the_first_of_default(request, release, kind):
    url = None
    if kind == "PostgreSQL":
        url = request.getfixturevalue("postgres").new_database()
        with (
            open_database(release / "trustlora.db", schema=None) as old,
            open_database(locate(release, url), schema="0004") as new,
            old.reading() as rows,
            new.transaction() as connection,
        ):
            _copy_rows(rows, connection)
    with serving(release / "model", release, database_url=url) as client:
        assert_same_replies(client, release)
        (model,) = client.get("/v1/models").json()["models"]
        assert (model["name"], model["live"], len(model["versions"])) == ("default", 1, 1)
