"""Two services on one PostgreSQL database."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.pictures import samples
from tests.support.running import assert_refused, bearer, eventually, serving, serving_process
from tests.support.traffic import Stream
from trustlora.registry import runtime

IMAGES = samples(3)


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.fixture
def pair(model_folder, url, tmp_path):
    with (
        serving(model_folder, tmp_path, database_url=url) as one,
        serving(model_folder, tmp_path, database_url=url) as other,
    ):
        yield one, other


def write_until(stop, client, acknowledged, prefix):
    for number in itertools.count():
        if stop.is_set():
            return
        try:
            response = client.put(f"/v1/tenants/{prefix}{number}", json={"coverage": 0.5})
        except httpx.TransportError:
            return
        assert response.status_code in (201, 503), response.text
        if response.is_success:
            acknowledged.add(f"{prefix}{number}")


def names(client):
    return {tenant["name"] for tenant in client.get("/v1/tenants").json()["tenants"]}


def test_what_one_acknowledges_the_other_serves(pair, uploads):
    one, other = pair

    def serves_the_same():
        ours, theirs = (own.predict(*IMAGES, tenant="shop") for own in pair)
        assert (ours["revision"], ours["mix"]) == (theirs["revision"], theirs["mix"])
        return ours["mix"]

    one.upload("night", uploads[0])
    other.policy("shop", weights={"night": 1})
    first = serves_the_same()
    one.upload("night", uploads[1])
    assert serves_the_same() != first
    other.post("/v1/adapters/night/rollback").raise_for_status()
    assert serves_the_same() == first
    assert_refused(one.delete("/v1/adapters/night"), 409, "shop")

    issued = one.issue("shop")
    assert other.get("/v1/whoami", headers=bearer(issued["key"])).json()["tenant"] == "shop"
    other.delete(f"/v1/tenants/shop/keys/{issued['id']}").raise_for_status()
    assert_refused(one.get("/v1/whoami", headers=bearer(issued["key"])), 401)
    one.delete("/v1/tenants/shop").raise_for_status()
    assert_refused(other.get("/v1/tenants/shop"), 404)


def test_changes_at_once_through_both_all_count_and_one_wins_a_revision(pair):
    changes = [{"alpha": 1}, {"audit_rate": 0.5}, {"on_drift": "reject"}, {"score": "msp"}]
    pair[0].policy("shop", coverage=0.5)

    def patch(client, change, headers=None):
        return client.patch("/v1/tenants/shop", json=change, headers=headers).status_code

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(patch, pair * 2, changes)) == {200}
        policy = pair[1].get("/v1/tenants/shop").json()
        assert all(change.items() <= policy.items() for change in changes)
        rivals = [{"alpha": step / 4} for step in range(4)]
        statuses = pool.map(patch, pair * 2, rivals, [{"If-Match": '"5"'}] * 4)
        assert sorted(statuses) == [200, 412, 412, 412]


def test_either_takes_the_others_ids_and_shows_the_traffic_of_both(pair):
    one, other = pair
    one.policy(audit_rate=1)
    Stream(other).label(Stream(one).send(30))
    assert Stream(one).label(Stream(other, seed=1).send(20))["labels"] == 50
    for client in pair:
        eventually(lambda own=client: Stream(own).counted() == 50)
        eventually(lambda own=client: own.get("/v1/stats").json()["replicas"] == 2)
        assert Stream(client).stats()["audit"]["labels"] == 50


def test_a_table_made_in_the_background_certifies_both_alike(model_with_images, url, tmp_path):
    with (
        serving(model_with_images, tmp_path, database_url=url) as one,
        serving(model_with_images, tmp_path, database_url=url) as other,
    ):
        one.policy("shop", alpha=0.4)
        assert {own.settled("shop")["calibration"] for own in (one, other)} == {"certified"}
        results = (own.predict(IMAGES[0], tenant="shop")["results"] for own in (one, other))
        assert len({result["threshold"] for (result,) in results}) == 1


def test_with_the_database_down_predictions_go_on_and_nothing_is_lost(pair, postgres):
    key, acknowledged, stop = pair[0].issue("default")["key"], set(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        writers = pool.map(write_until, [stop] * 2, pair, [acknowledged] * 2, "ab")
        try:
            eventually(lambda: len(acknowledged) > 5)
            postgres.crash()
            try:
                for client in pair:
                    assert client.post(
                        "/v1/predict", content=IMAGES[0], headers=bearer(key)
                    ).is_success
                    assert_refused(client.put("/v1/tenants/late"), 503, "database")
                    assert client.get("/readyz").is_success
                    eventually(lambda own=client: own.series()["trustlora_database_up",] == 0)
            finally:
                postgres.start()
            before = len(acknowledged)
            eventually(lambda: len(acknowledged) > before + 5)
        finally:
            stop.set()
        list(writers)
    eventually(lambda: acknowledged <= names(pair[0]) == names(pair[1]))
    eventually(lambda: Stream(pair[0]).counted() == 2)


def test_a_replica_killed_while_it_writes_loses_nothing_and_blocks_no_other(
    model_folder, url, tmp_path
):
    with (
        serving(model_folder, tmp_path, database_url=url) as survivor,
        serving_process(tmp_path, "--model", model_folder, "--database-url", url) as running,
        ThreadPoolExecutor(3) as pool,
    ):
        (process, doomed, _), acknowledged = running, set()
        writers = pool.map(lambda p: write_until(threading.Event(), doomed, acknowledged, p), "abc")
        try:
            eventually(lambda: len(acknowledged) > 10)
        finally:
            process.kill()
        list(writers)
        survivor.policy("afterwards")
        assert acknowledged <= names(survivor)


def test_an_upload_while_a_replica_starts_reaches_it(
    model_folder, url, uploads, tmp_path, monkeypatch
):
    read = runtime.AdapterRegistry

    def read_and_be_outdated(*arguments):
        active = read(*arguments)
        first.upload("night", uploads[0])
        return active

    with serving(model_folder, tmp_path, database_url=url) as first:
        monkeypatch.setattr(runtime, "AdapterRegistry", read_and_be_outdated)
        with serving(model_folder, tmp_path, database_url=url) as second:
            assert second.get("/v1/adapters/night").is_success
