"""What two front ends must share. Each test has tenants of its own on one service."""

import json
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest

from tests.support import pictures
from tests.support.devices import admitted, held
from tests.support.forking import forked_front_end
from tests.support.running import (
    Client,
    assert_refused,
    bearer,
    begun_request,
    eventually,
    serving,
    through_front_ends,
)
from tests.support.traffic import Stream
from trustlora.api.front_ends import pool
from trustlora.api.front_ends.link import Link
from trustlora.api.front_ends.messages import Read

pytestmark = [pytest.mark.one_path, pytest.mark.xdist_group("two front ends")]
IMAGES = pictures.samples(6)


@pytest.fixture(scope="module")
def processes():
    """The front ends that have been started, the oldest first."""
    started = []

    def start(*arguments, **options):
        started.append(forked_front_end(*arguments, **options))
        return started[-1]

    with mock.patch.object(pool, "subprocess", SimpleNamespace(Popen=start)):
        yield started


@pytest.fixture(scope="module")
def client(model_folder, tmp_path_factory, processes):
    settings = {"front_ends": 2, "queue_size": 80, "max_decoding_pixels": 800_000}
    with serving(model_folder, tmp_path_factory.mktemp("state"), **settings) as client:
        yield client


@pytest.fixture
def pair(client, processes):
    """A client of each front end. Each connects while the other process is stopped."""
    with ExitStack() as opened:
        clients = []
        for other in reversed(processes[-2:]):
            options = {"timeout": 120, "trust_env": False}
            limits = httpx.Limits(max_connections=1, keepalive_expiry=None)
            own = opened.enter_context(Client(base_url=client.base_url, limits=limits, **options))
            os.kill(other.pid, signal.SIGSTOP)
            try:
                own.get("/readyz").raise_for_status()
            finally:
                os.kill(other.pid, signal.SIGCONT)
            clients.append(own)
        yield clients


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as threads:
        yield threads


def predict(client, tenant, count=1, **headers):
    files = [("file", IMAGES[0])] * count
    return client.post("/v1/predict", files=files, headers={"X-Tenant": tenant} | headers)


def scored(client):
    return client.series()["trustlora_front_end_images_total",]


def test_the_reply_is_that_of_the_services_own_pipeline(client, threads):
    """A request that names a version is left to that pipeline. One image is too large for here."""
    client.policy("same", audit_rate=1)
    outsized = pictures.encode(pictures.noise(500, 500))
    bodies = [[own] for own in IMAGES] + [[IMAGES[0], b"no image", outsized], [b"a", b"b"]]

    def replies(**query):
        def reply(images):
            files = [("file", image) for image in images]
            headers = {"X-Tenant": "same", "X-Reference": "order-17"}
            params = {"top_k": len(images)} | query
            text = client.post("/v1/predict", files=files, headers=headers, params=params).text
            found = json.loads(text, parse_float=lambda own: pytest.approx(float(own), abs=0.05))
            for result in found["results"]:
                if "id" in result:
                    record = vars(client.service.signer.open(result["id"]))
                    varying = "issued_at", "nonce", "score", "confidence", "_so_far"
                    result["id"] = {k: v for k, v in record.items() if not k.endswith(varying)}
            return found, json.loads(text)

        return list(threads.map(reply, bodies))

    before = scored(client)
    there = replies(version=1)
    assert scored(client) == before
    here = replies()
    assert scored(client) == before + len(IMAGES) + 2
    for (expected, _), (opened, plain) in zip(there, here, strict=True):
        for result, other in zip(plain["results"], opened["results"], strict=True):
            result |= {"id": other["id"]} if "id" in other else {}
        assert plain == expected


def test_a_rate_limit_is_exact_and_refuses_before_the_body(client, pair):
    client.policy("slow")
    key = client.issue("slow")["key"]
    admission = client.service.admission
    with mock.patch.object(admission.rate_limiter, "_clock", return_value=0):
        client.put("/v1/tenants/slow/limits", json={"images_per_second": 5}).raise_for_status()
        statuses = [predict(own, "slow").status_code for own in pair * 4]
        assert statuses == [200] * 5 + [429] * 3
        for route in ("/v1/predict", "/v2/models/slow/infer", "/v2/models/slow/versions/1/infer"):
            with begun_request(client, b"", 1000, f"POST {route}", key) as connection:
                assert connection.recv(100).startswith(b"HTTP/1.1 429")
        client.put("/v1/tenants/slow/limits", json={}).raise_for_status()
        assert all(predict(own, "slow").is_success for own in pair)


def test_the_queue_and_a_tenants_share_of_it_are_exact(client, pair, threads):
    client.policy("flood")
    with held(client) as gate:
        first = threads.submit(predict, pair[0], "flood", 40)
        eventually(lambda: admitted(client) == 40)
        assert_refused(predict(pair[1], "flood", 21), 429, "40 of them this tenant's")
        second = threads.submit(predict, pair[1], "flood", 20)
        eventually(lambda: admitted(client) == 60)
        assert_refused(predict(client, "default", 21), 429, "60 images are waiting")
        gate.opened.set()
        assert [len(own.result().json()["results"]) for own in (first, second)] == [40, 20]
    assert admitted(client) == 0


def test_an_alarm_needs_the_traffic_of_both_and_then_holds_on_both(client, pair):
    client.policy("shifted", on_drift="reject")
    one, other = (Stream(own, "shifted", seed) for seed, own in enumerate(pair))
    one.send(90, unknown=1)
    assert [own.claim() for own in (one, other)] == [("certified", None)] * 2
    other.send(90, unknown=1)
    assert [own.claim() for own in (one, other)] == [("estimated", "drift")] * 2
    assert "drift" in {result["reason"] for result in one.send(10, unknown=0)}
    client.delete("/v1/tenants/shifted/alarm").raise_for_status()
    assert [own.claim() for own in (one, other)] == [("certified", None)] * 2


def test_a_stuck_camera_audits_and_metrics_add_up(client, pair):
    client.policy("counted", audit_rate=1)
    name = "trustlora_request_duration_seconds_count", "/v1/predict", "2xx"
    predict(client, "default")
    before = client.series()[name]
    replies = [predict(own, "counted", 45).json() for own in pair]
    assert [reply["warning"] for reply in replies] == [None, "repeats"]
    records = [client.service.signer.open(r["id"]) for own in replies for r in own["results"]]
    assert len({(record.series, record.image) for record in records}) == 1
    assert [r.accepted_so_far + r.rejected_so_far for r in records] == list(range(1, 91))
    eventually(lambda: client.series()[name] == before + 2)
    series = client.series()
    assert (
        sum(
            series["trustlora_predictions_total", *sorted((d, "counted"))]
            for d in ("accept", "reject")
        )
        == 90
    )
    assert series["trustlora_score_percentile_count", "counted"] == 1
    assert Stream(client, "counted").counted() == 90


def test_a_write_holds_for_the_very_next_request_on_either(client, pair, uploads):
    client.upload("night", uploads[0])
    client.policy("changing", weights={"night": 1}, threshold=0.5)
    issued = client.issue("changing", "predict")
    key = bearer(issued["key"])

    def seen():
        replies = [predict(own, "changing", **key).json() for own in pair]
        return {(r["revision"], r["mix"], r["results"][0]["decision"]) for r in replies}

    ((_, mix, decision),) = seen()
    assert decision == "accept"
    pair[0].patch("/v1/tenants/changing", json={"threshold": 1}).raise_for_status()
    assert seen() == {(2, mix, "reject")}
    pair[1].upload("night", uploads[1])
    assert (
        seen()
        == {(2, client.get("/v1/tenants/changing").json()["mix"], "reject")}
        != {(2, mix, "reject")}
    )

    with begun_request(client, IMAGES[0][:10], len(IMAGES[0]), key=issued["key"]) as slow:
        pair[0].delete(f"/v1/tenants/changing/keys/{issued['id']}").raise_for_status()
        assert [predict(own, "changing", **key).status_code for own in pair] == [401, 401]
        slow.sendall(IMAGES[0][10:])
        assert slow.recv(100).startswith(b"HTTP/1.1 401")
    pair[1].delete("/v1/tenants/changing").raise_for_status()
    assert [predict(own, "changing").status_code for own in pair] == [404, 404]


def test_no_body_goes_through_the_link_and_only_other_routes_are_relayed(client, pair):
    orders, send = [], Link.send

    def noting(link, message):
        orders.append(type(message))
        send(link, message)

    client.policy("kept", keep_images="review", audit_rate=1)
    image, own = pictures.encode(pictures.noise(200, 200)), pair[0]
    parsed = through_front_ends(client.service, "parsed")
    with (
        mock.patch.object(Link, "send", noting),
        mock.patch("pickle.loads", wraps=pickle.loads) as loads,
    ):
        own.predict(image, tenant="kept")
        own.predict(image, alpha=0)
        assert Read not in orders
        own.post("/v1/tenants/default/explain", content=image).raise_for_status()
        assert Read in orders
    assert 0 < sum(len(call.args[0]) for call in loads.call_args_list) < len(image) / 10
    assert through_front_ends(client.service, "parsed") >= parsed + 2
    (item,) = client.get("/v1/tenants/kept/review").json()["items"]
    assert client.get(f"/v1/review/{item['id']}/image").content == image


def arenas():
    """The inodes of those that this process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "trustlora-arena" in line}


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
def test_a_killed_one_gives_back_its_room_and_its_images_never_run(
    client, pair, processes, threads
):
    before = arenas()
    with held(client) as gate:
        running = threads.submit(predict, pair[1], "default")
        gate.reached.wait(120)
        lost = threads.submit(predict, pair[0], "default", 30)
        eventually(lambda: len(client.service.scheduler._queue) == 30)
        processes[-2].kill()
        eventually(lambda: admitted(client) == 1)
        assert isinstance(lost.exception(), httpx.TransportError)
        gate.opened.set()
        assert running.result().is_success
        assert predict(pair[1], "default").is_success
        assert gate.images == 2
    eventually(lambda: len(processes) == 3)
    eventually(lambda: len(before - arenas()) == 1)
