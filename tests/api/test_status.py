import re

import numpy as np
import pytest

from tests.support.pictures import samples
from tests.support.running import assert_refused

IMAGES = samples(12)


def test_the_model_is_described(client):
    model = client.get("/v1/model").json()
    assert model["labels"] == ["blue", "green", "red"]
    assert (model["view_size"], model["input_size"]) == (16, 28)
    assert (model["backend"], model["precision"]) == ("torch", "float32")
    assert model["limits"]["max_request_images"] == 64
    assert len(model["calibrated_mixes"]) == 7


def test_health_fails_once_the_worker_has_stopped(client):
    assert client.get("/healthz").json() == {"status": "ok"}
    client.service.scheduler.close()
    for path in ("/healthz", "/readyz"):
        assert_refused(client.get(path), 503, "worker")


def test_metrics_count_decisions_latency_batches_and_the_cache(client):
    tenant = client.policy("shop", coverage=0.5, alpha=0)
    before = client.series()
    decisions = [r["decision"] for r in client.predict(*IMAGES, tenant="shop")["results"]]
    client.predict(IMAGES[0], tenant="shop", alpha=0.5)
    after = client.series()

    def rise(*key):
        return after[key] - before.get(key, 0)

    counted = [rise("trustlora_predictions_total", d, "shop") for d in ("accept", "reject")]
    assert sum(counted) == 13
    assert counted[1] - decisions.count("reject") in (0, 1)
    assert rise("trustlora_request_duration_seconds_count", "/v1/predict", "2xx") == 2
    assert (rise("trustlora_batch_size_count"), rise("trustlora_batch_size_sum")) == (2, 13)
    assert (rise("trustlora_cache_hits_total"), rise("trustlora_cache_misses_total")) == (1, 1)
    expected = after["trustlora_expected_rejection_ratio", "shop"]
    assert expected == pytest.approx(1 - tenant["expected_coverage"], abs=1e-4)


def test_callers_cannot_add_series_and_a_deleted_tenant_leaves_none(client):
    def wander(value):
        assert_refused(client.get(f"/{value}"), 404, "/docs")
        assert_refused(client.get(f"/v1/tenants/t{value}"), 404)
        client.predict(IMAGES[0], alpha=value)
        return set(client.series())

    wander(0.5)
    before = wander(0.5)
    assert all(wander(value) == before for value in np.random.default_rng(0).random(20))
    for value in np.random.default_rng(1).random(200):
        client.post(
            f"/{value}/v1/predict", params={"alpha": value}, headers={"X-Tenant": str(value)}
        )
    assert set(client.series()) == before
    client.policy("shop")
    client.predict(IMAGES[0], tenant="shop")
    client.delete("/v1/tenants/shop")
    assert not [key for key in client.series() if "shop" in key]


def test_the_docs_need_no_other_host_and_their_examples_work(client):
    page = client.get("/docs").text
    for link in re.findall(r'(?:src|href)="([^"]+)"', page):
        assert link.startswith("/")
        assert client.get(link).status_code == 200
    document = client.get("/openapi.json")
    for name in re.findall(r"#/components/schemas/([\w-]+)", document.text):
        assert name in document.json()["components"]["schemas"]

    def json_body(path, method):
        return document.json()["paths"][path][method]["requestBody"]["content"]["application/json"]

    example = json_body("/v1/predict", "post")["example"]
    assert client.post("/v1/predict", json=example).status_code == 200
    for example in json_body("/v1/tenants/{name}", "put")["examples"].values():
        reply = client.policy(**example["value"], allow_estimate=True)
        assert reply.items() >= example["value"].items()
