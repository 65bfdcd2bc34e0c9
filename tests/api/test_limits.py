from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.devices import admitted, held
from tests.support.pictures import samples
from tests.support.running import assert_refused, bearer, begun_request, eventually, serving

IMAGE = samples(1)[0]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def predict(client, count=1, tenant="default", **headers):
    files = [("file", IMAGE)] * count
    return client.post("/v1/predict", files=files, headers={"X-Tenant": tenant} | headers)


def test_a_rate_limit_binds_one_tenant_and_says_when_to_come_back(model_folder, tmp_path):
    with serving(model_folder, tmp_path, rate_limit=0.01) as client:
        client.policy("shop")
        assert predict(client, 2).status_code == 200
        assert_refused(refused := predict(client), 429, "0.01 images a second", "--rate-limit")
        assert refused.json()["error"]["code"] == "rate_limited"
        assert 100 < int(refused.headers["Retry-After"]) <= 200
        tried = [client.post("/v1/tenants/default/explain", content=IMAGE) for _ in range(2)]
        assert [own.status_code for own in tried] == [200, 429], "trials have a limit of their own"
        assert_refused(client.post("/v2/models/default/infer"), 429)
        assert predict(client, tenant="shop").status_code == 200
        limits = "/v1/tenants/default/limits"
        assert client.put(limits, json={"images_per_second": 1e9}).is_success
        assert predict(client).status_code == 200
        assert client.put(limits, json={}).json() == {"images_per_second": 0.01}
        assert_refused(client.put(limits, json={"images_per_second": 0}), 422, "images_per_second")
        assert client.series()["trustlora_refusals_total", "429"] == 3
        assert (
            client.series()["trustlora_request_duration_seconds_count", "/v1/predict", "4xx"] == 1
        )


def test_a_flood_is_refused_unread_and_leaves_room_and_health(model_folder, tmp_path, pool):
    settings = {"queue_size": 8, "max_request_images": 8}
    with serving(model_folder, tmp_path, **settings) as client, held(client) as gate:
        client.policy("quiet")
        flood = pool.submit(predict, client, 6)
        eventually(lambda: admitted(client) == 6)
        with begun_request(client, b"", 1000) as connection:
            assert b"429 Too Many" in connection.recv(1000)
        assert_refused(predict(client), 429, "6 of them this tenant's", "--queue-size")
        quiet = pool.submit(predict, client, 2, "quiet")
        eventually(lambda: admitted(client) == 8)
        assert client.get("/healthz").is_success
        assert client.get("/readyz").is_success
        gate.opened.set()
        assert flood.result().is_success
        assert quiet.result().is_success


def test_bodies_share_a_bounded_memory_and_give_it_back(model_folder, tmp_path):
    sizes = dict.fromkeys(("max_buffered_bytes", "max_request_bytes", "max_adapter_bytes"), 10_000)
    with serving(model_folder, tmp_path, **sizes) as client:
        client.policy("quiet")
        with begun_request(client, bytes(7400), 9000):
            eventually(lambda: predict(client).status_code == 429)
            assert_refused(predict(client), 429, "--max-buffered-bytes")
            assert predict(client, tenant="quiet").is_success
        eventually(lambda: predict(client, 8).is_success)


def test_a_body_that_stalls_is_cut_off(model_folder, tmp_path):
    with (
        serving(model_folder, tmp_path, body_timeout=0.05) as client,
        begun_request(client, IMAGE[:10], len(IMAGE)) as connection,
    ):
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 408")
    assert b"--body-timeout" in reply


def test_work_past_its_deadline_or_whose_caller_left_never_reaches_the_device(client, pool):
    with held(client) as gate:
        first = pool.submit(predict, client)
        gate.reached.wait(120)
        late = predict(client, 3, **{"X-Timeout": "0.5"})
        assert_refused(late, 504, "X-Timeout", "--request-timeout")
        with begun_request(client, IMAGE, len(IMAGE)):
            eventually(lambda: admitted(client) == 2)
        eventually(lambda: admitted(client) == 1)
        gate.opened.set()
        assert first.result().is_success
        assert predict(client).is_success
        assert gate.images == 2


def test_a_deadline_must_be_a_number_of_seconds(client):
    for text in ("0", "-1", "nan", "inf", "5s", ""):
        assert_refused(predict(client, **{"X-Timeout": text}), 422, "X-Timeout")


def test_tables_for_tuning_are_capped(model_with_images, uploads, tmp_path):
    with serving(model_with_images, tmp_path, max_pending_tables=1) as client:
        client.upload("night", uploads[0])
        with held(client):
            for name, weight in (("first", 1), ("second", 2)):
                client.policy(name, weights={"night": weight}, coverage=0.5)
            assert client.post("/v1/tenants/first/tune").status_code == 202
            assert_refused(client.post("/v1/tenants/second/tune"), 429, "--max-pending-tables")


def test_a_tenants_calls_are_capped_and_a_slow_body_does_not_outlive_its_key(
    model_folder, tmp_path
):
    with serving(model_folder, tmp_path, max_tenant_calls=1) as client:
        client.policy("shop")
        issued, body, path = client.issue("shop"), b'{"alpha": 1}', "/v1/tenants/shop"
        key = bearer(issued["key"])
        with begun_request(client, body[:1], len(body), f"PATCH {path}", issued["key"]) as slow:
            assert_refused(client.get(path, headers=key), 429, "--max-tenant-calls")
            assert client.post("/v1/predict", content=IMAGE, headers=key).is_success
            client.delete(f"{path}/keys/{issued['id']}").raise_for_status()
            slow.sendall(body[1:])
            assert b"401 Unauthorized" in slow.recv(1000)
        assert client.get(path).json()["alpha"] == 0.5
        key = bearer(client.issue("shop")["key"])
        eventually(lambda: client.get(path, headers=key).is_success)


def test_json_with_a_great_many_values_is_refused_unparsed(client):
    body = b'{"items": [[' + b"{}," * 200_000 + b"{}]]}"
    assert_refused(client.post("/v1/feedback", content=body), 413, "values")
