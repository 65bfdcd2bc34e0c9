"""Quotas, ages, erasure, faults and replicas."""

import sqlite3
import time
from contextlib import closing
from unittest import mock

from sqlalchemy import event

from tests.support import pictures
from tests.support.review import Shop
from tests.support.running import assert_refused, eventually, serving, serving_process
from trustlora import retention


def ids(items):
    return [item["id"] for item in items]


def test_a_full_queue_drops_its_oldest_unlabelled_rejected_pictures_first(model_folder, tmp_path):
    with serving(model_folder, tmp_path, max_kept_images=20) as client:
        shop = Shop(client, audit_rate=1, threshold=1)
        audited = ids(shop.send(8))
        client.patch(shop.path, json={"audit_rate": 0})
        labelled = ids(shop.send(2))
        shop.give(dict.fromkeys(labelled))
        rejected = ids(shop.send(25))
        assert ids(shop.queue()) == audited + rejected[-10:]
        client.patch(shop.path, json={"audit_rate": 1})
        later = ids(shop.send(13))
        assert (ids(shop.queue()), ids(shop.queue("labelled"))) == (audited[3:] + later, labelled)
        assert shop.get("/summary")["dropped"] == 28
        assert client.series()["trustlora_review_images_total", "evicted"] == 28


def test_the_bytes_are_bounded_and_a_stuck_camera_fills_nothing(model_folder, tmp_path):
    with serving(model_folder, tmp_path, max_kept_bytes=10_000) as client:
        shop = Shop(client, audit_rate=1)
        client.predict(*pictures.samples(1) * 50)
        assert (len(shop.queue()), shop.get("/summary")["dropped"]) == (3, 47)
        shop.send(40)
        summary = shop.get("/summary")
        sizes = [len(client.get(f"/v1/review/{id}/image").content) for id in ids(shop.queue())]
        assert 9000 < summary["size"] == sum(sizes) <= 10_000


def test_erased_and_expired_pictures_leave_no_byte_in_the_state(model_folder, tmp_path):
    def is_stored(result):
        state = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        return result["file"][100:140] in state

    with serving(model_folder, tmp_path) as client:
        shops = [Shop(client, name, seed=n, audit_rate=1) for n, name in enumerate("abcd")]
        firsts = [shop.send(5)[0] for shop in shops]
        for shop in shops:
            shop.label_queue()
            shop.export()
        assert all(map(is_stored, firsts))
        assert client.delete(f"/v1/review/{firsts[0]['id']}").status_code == 204
        assert_refused(client.get(f"/v1/review/{firsts[0]['id']}/image"), 404)
        assert len(shops[0].export().namelist()) == 4 + 2
        client.delete("/v1/tenants/b").raise_for_status()
        client.delete("/v1/tenants/c/review").raise_for_status()
        eventually(lambda: list(map(is_stored, firsts)) == [False, False, False, True])
        service = client.service
        with mock.patch.object(retention.time, "time", return_value=time.time() + 91 * 86_400):
            retention.prune(service.settings, service.database, service.tenants, service.feedback)
        eventually(lambda: not is_stored(firsts[3]))
        assert [shops[n].get("/summary")["size"] for n in (0, 2, 3)] == [0, 0, 0]


def test_a_full_disk_fails_no_prediction_and_the_pictures_wait(model_folder, tmp_path):
    refusals = []

    def fill(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO kept_files"):
            refusals.append(statement)
            raise sqlite3.OperationalError("database or disk is full")

    with serving(model_folder, tmp_path) as client:
        shop, engine = Shop(client, audit_rate=1), client.service.database._engine
        event.listen(engine, "before_cursor_execute", fill)
        results = shop.send(10)
        assert (shop.queue(), bool(refusals)) == ([], True)
        results += shop.send(10)
        shop.give({results[0]["id"]: "red"})
        event.remove(engine, "before_cursor_execute", fill)
        assert ids(shop.queue()) == ids(results[1:])
        assert [item["label"] for item in shop.queue("labelled")] == ["red"]


def test_replicas_share_one_queue(model_folder, postgres, tmp_path):
    url = postgres.new_database()
    with (
        serving(model_folder, tmp_path, database_url=url, max_kept_images=50) as one,
        serving(model_folder, tmp_path, database_url=url) as two,
    ):
        shop = Shop(one, threshold=1, audit_rate=0.3)
        shop.send(90)
        queue = f"{shop.path}/review"
        eventually(lambda: two.get(f"{queue}/summary").json()["open"] == 50)
        claims = [
            ids(own.post(f"{queue}/claim", json={"reviewer": name, "count": 5}).json()["items"])
            for name, own in (("a", one), ("b", two))
        ]
        assert len({*claims[0], *claims[1]}) == 10
        assert two.get(f"{queue}/groups").json()["groups"]
        shop.label_queue()
        page = two.get(queue, params={"status": "labelled", "limit": 30}).json()
        rest = two.get(queue, params={"status": "labelled", "after": page["next"]}).json()
        assert len({*ids(page["items"] + rest["items"])}) == 50
        assert len(two.get("/v1/feedback").json()["items"]) == 50
        assert two.delete(f"/v1/review/{claims[0][0]}").status_code == 204
        assert len(shop.export().namelist()) == 49 + 2


def test_sigkill_loses_no_acknowledged_label(model_folder, tmp_path):
    with serving_process(tmp_path, "--model", model_folder) as (process, client, _):
        shop = Shop(client, audit_rate=1)
        shop.send(20)
        shop.label_queue()
        process.kill()
    with closing(sqlite3.connect(tmp_path / "trustlora.db")) as database:
        query = "SELECT token, label FROM kept_pictures WHERE status = 'labelled'"
        assert dict(database.execute(query)) == shop.truths
        assert dict(database.execute("SELECT token, label FROM feedback")) == shop.truths
