import json
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from tests.support.devices import before_each_batch, held
from tests.support.pictures import samples
from tests.support.running import (
    ADMIN_KEY,
    assert_refused,
    bearer,
    eventually,
    serving,
    serving_process,
)
from tests.support.traffic import Stream

IMAGES = samples(12)


def raising(error, above=0):
    def hook(size):
        if size > above:
            raise error

    return hook


def test_a_batch_that_does_not_fit_is_run_in_smaller_ones(client):
    expected = client.scores(*IMAGES)
    with before_each_batch(client, raising(torch.OutOfMemoryError("CUDA out of memory"), above=1)):
        assert client.scores(*IMAGES) == pytest.approx(expected, abs=0.05)
        failures = client.series()["trustlora_out_of_memory_total",]
        client.scores(*IMAGES)
        assert client.series()["trustlora_out_of_memory_total",] == failures > 0
    with before_each_batch(client, raising(MemoryError())):
        assert_refused(client.post("/v1/predict", content=IMAGES[0]), 503, "--cache-bytes")
    assert client.get("/healthz").is_success
    assert client.scores(*IMAGES) == pytest.approx(expected, abs=0.05)


def test_a_poisoned_device_fails_its_requests_and_the_probes(client):
    error = RuntimeError("CUDA error: an illegal memory access was encountered")
    with before_each_batch(client, raising(error)):
        assert_refused(client.post("/v1/predict", content=IMAGES[0]), 503, "Restart")
    for path in ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"):
        assert_refused(client.get(path), 503, "the device has failed")
    assert client.series()["trustlora_worker_up",] == 0


def test_any_other_error_fails_one_request_and_shows_only_its_id(client, caplog):
    with before_each_batch(client, raising(RuntimeError("a private detail"))):
        response = client.post("/v1/predict", content=IMAGES[0])
    assert_refused(response, 500, "log")
    assert response.headers["X-Request-ID"]
    assert "private" in caplog.text
    assert "private" not in response.text
    assert client.predict(IMAGES[0])["results"]


def test_a_hang_fails_the_waiting_and_the_probe_until_it_ends(model_folder, tmp_path):
    with serving(model_folder, tmp_path, worker_timeout=2) as client:
        with held(client):
            assert_refused(client.post("/v1/predict", content=IMAGES[0]), 503, "stuck")
            assert_refused(client.get("/healthz"), 503, "--worker-timeout")
        eventually(lambda: client.get("/healthz").is_success)
        assert client.predict(IMAGES[0])["results"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_with_the_disk_full_predictions_go_on_and_writes_get_503(model_folder, uploads, tmp_path):
    with serving_process(tmp_path, "--model", model_folder) as (process, client, _):
        before = client.policy("shop", alpha=0.25)
        room = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1, room[1]))
        item = {"id": client.predict(IMAGES[0], tenant="shop")["results"][0]["id"], "label": None}
        for response in (
            client.patch("/v1/tenants/shop", json={"alpha": 1}),
            client.put("/v1/adapters/night", files=uploads[0]),
            client.post("/v1/feedback", json={"items": [item]}),
            client.post("/v1/tenants/shop/keys"),
        ):
            assert_refused(response, 503, "database")
        assert client.get("/v1/tenants/shop").json() == before
        assert client.predict(IMAGES[0], tenant="shop")["alpha"] == 0.25
        assert client.get("/healthz").is_success
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, room)
        assert client.policy("shop", alpha=1)["revision"] == 2


def test_sigterm_drops_readiness_then_answers_all_it_admitted(model_folder, tmp_path):
    options = ("--model", model_folder, "--drain-seconds", "3")
    with serving_process(tmp_path, *options) as (process, client, _), ThreadPoolExecutor() as pool:
        client.get("/readyz").raise_for_status()  # The banner comes before a front end is started.

        def until_refused():
            answered = 0
            while True:
                try:
                    answered += len(client.scores(*IMAGES))
                except httpx.TransportError:
                    return answered

        def slow_body():
            yield IMAGES[0][:10]
            process.send_signal(signal.SIGTERM)
            eventually(lambda: client.get("/readyz").status_code == 503)
            assert client.get("/healthz").is_success
            assert client.predict(IMAGES[0])["results"]
            assert all(caller.result() for caller in callers)
            yield IMAGES[0][10:]

        callers = [pool.submit(until_refused) for _ in range(3)]
        assert client.post("/v1/predict", content=slow_body()).status_code == 200
        assert process.wait(120) == 0
        answered = sum(caller.result() for caller in callers) + 2
    with serving(model_folder, tmp_path) as client:
        assert Stream(client).counted() == answered


def test_the_log_is_json_with_request_ids_and_no_key(
    model_folder, tmp_path, monkeypatch, capfd, front_ends
):
    monkeypatch.setenv("TRUSTLORA_ADMIN_KEY", ADMIN_KEY)
    options = ("--model", model_folder, "--access-log")
    # Once with all its imports, since a library may write to the log as it loads.
    with serving_process(tmp_path, *options, new_interpreter=not front_ends) as running:
        process, client, banner = running
        client.headers.update(bearer(ADMIN_KEY))
        issued = client.issue("default")
        headers = bearer(issued["key"]) | {"X-Request-ID": "order-17"}
        given = client.post("/v1/predict", content=IMAGES[0], headers=headers)
        made = client.get(f"/v1/tenants/{issued['key']}", headers={"X-Request-ID": '"}, {'})
        client.get("/v1/model", headers=bearer("mistyped-key"))
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0
    log = capfd.readouterr().err
    lines = list(map(json.loads, log.splitlines()))
    assert all({"time", "level", "message"} <= line.keys() for line in lines)
    by_id = {line.get("request_id"): line for line in lines}
    assert given.headers["X-Request-ID"] == "order-17"
    assert (by_id["order-17"]["status"], by_id["order-17"]["key_id"]) == (200, issued["id"])
    assert by_id[made.headers["X-Request-ID"]]["status"] == 404
    assert not [key for key in (ADMIN_KEY, issued["key"], "mistyped") if key in log + banner]
