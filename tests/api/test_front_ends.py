"""What is particular to front ends. The API's other tests run through one too."""

import os
import signal
import socket
from pathlib import Path

import pytest

from tests.support import pictures
from tests.support.running import (
    assert_refused,
    begun_request,
    eventually,
    serving,
    serving_process,
)

pytestmark = [
    pytest.mark.one_path,
    pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads /proc"),
]
IMAGES = [*pictures.samples(2), pictures.encode(pictures.noise(40, 30), "JPEG"), b"no image"]


def front_ends_of(process):
    return [
        int(pid)
        for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    ]


def is_refused(client):
    try:
        socket.create_connection(("127.0.0.1", client.base_url.port)).close()
    except ConnectionError:
        return True
    return False


@pytest.fixture
def fronted(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TRUSTLORA_ADMIN_KEY", "key")
    options = ("--front-ends", "2", "--decoder", "device", "--max-image-bytes", "5000")
    with serving_process(tmp_path / "fronted", "--model", model_folder, *options) as (
        process,
        client,
        banner,
    ):
        assert "through front ends: 2" in banner
        client.headers["Authorization"] = "Bearer key"
        client.get("/readyz").raise_for_status()
        yield process, client


def test_callers_see_the_same_service_and_none_outlives_it(client, fronted, uploads):
    process, through = fronted
    replies = []
    for own in (client, through):
        own.upload("night", uploads[0])
        assert own.put("/v1/tenants/shop", json={"weights": {"night": 1}}).headers["ETag"] == '"1"'
        replies.append(own.predict(*IMAGES, tenant="shop"))
    direct, passed = (reply.pop("results") for reply in replies)
    assert (replies[0], direct.pop()) == (replies[1], passed.pop())
    assert [r["score"] for r in passed] == pytest.approx([r["score"] for r in direct], abs=0.2)
    assert len(through.predict(IMAGES[0], top_k=3)["results"][0]["top"]) == 3
    labelled = through.post(
        "/v1/feedback", json={"items": [{"id": passed[0]["id"], "label": None}]}
    )
    assert labelled.json()["recorded"] == 1
    assert through.get("/dashboard/main.js").text == client.get("/dashboard/main.js").text

    for path in ("/v1/predict", "/v1/predict?top_k=1"):
        assert_refused(through.post(path, content=b"x", headers={"Authorization": "no"}), 401)
        assert_refused(through.post(path, content=b"x", headers={"X-Tenant": "nobody"}), 404)
        assert_refused(through.post(path, content=bytes(5001)), 413, "--max-image-bytes")
        assert_refused(through.post(path, content=iter([b"x"])), 422, "Not an image")
    series = through.series()
    assert series["trustlora_request_duration_seconds_count", "/v1/predict", "2xx"] == 2
    assert series["trustlora_request_duration_seconds_count", "/v1/predict", "4xx"] == 6
    assert sum(series["trustlora_predictions_total", d, "shop"] for d in ("accept", "reject")) == 3

    process.kill()
    eventually(lambda: is_refused(through))


def test_a_killed_one_is_replaced_and_sigterm_loses_no_request_under_way(fronted):
    process, client = fronted
    killed = front_ends_of(process)
    assert len(killed) == 2
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: len(set(front_ends_of(process)) - set(killed)) == 2)
    client.predict(IMAGES[0])

    def slow_body():
        yield IMAGES[0][:10]
        process.send_signal(signal.SIGTERM)
        eventually(lambda: is_refused(client))
        yield IMAGES[0][10:]

    assert client.post("/v1/predict", content=slow_body()).json()["results"][0]["label"] == "blue"
    assert process.wait(120) == 0


def test_a_bad_deadline_has_its_id_metric_and_log_line(model_folder, tmp_path, capfd):
    with serving(model_folder, tmp_path, front_ends=1, access_log=True) as client:
        headers = {"X-Timeout": "soon", "X-Request-ID": "order-17"}
        response = client.post("/v1/predict", content=IMAGES[0], headers=headers)
        assert_refused(response, 422, "X-Timeout")
        assert response.headers["X-Request-ID"] == "order-17"
        series = client.series()
    assert series["trustlora_request_duration_seconds_count", "/v1/predict", "4xx"] == 1
    assert "POST /v1/predict 422" in capfd.readouterr().err


def test_a_request_under_way_gets_503_when_the_service_dies(fronted):
    process, client = fronted
    with begun_request(client, IMAGES[0][:10], len(IMAGES[0]), key="key") as connection:
        process.kill()
        assert connection.recv(100).startswith(b"HTTP/1.1 503")
