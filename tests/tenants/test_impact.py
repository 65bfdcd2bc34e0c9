"""Every change can be tried first, says what it did, and can wait for its certificate."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support import backbones
from tests.support.devices import before_each_batch, held
from tests.support.pictures import write_dataset
from tests.support.running import (
    ADMIN_KEY,
    assert_refused,
    bearer,
    eventually,
    run_cli,
    serving,
)
from tests.support.traffic import Stream
from tests.support.versions import zipped

DRY, WAIT = {"dry_run": "true"}, {"wait": "certified"}


@pytest.fixture(scope="module")
def poor(transformer, tmp_path_factory):
    """An adapter that ruins the model."""
    backbones.peft_adapter(transformer, folder := tmp_path_factory.mktemp("poor"), 9, strength=3)
    return backbones.adapter_files(folder)


@pytest.fixture
def client(model_with_images, tmp_path):
    with serving(model_with_images, tmp_path, admin_key=ADMIN_KEY) as client:
        yield client


def stored(client):
    """Every row that a write could touch."""
    with closing(sqlite3.connect(client.service.database.name)) as database:
        return [line for line in database.iterdump() if '"activity"' not in line]


def history(client, tenant="default", **query):
    return client.get(f"/v1/tenants/{tenant}/history", params=query).json()["revisions"]


def test_a_poor_swap_and_its_rollback_show_their_impact_and_are_in_each_history(client, poor):
    before = client.policy("shop", max_risk=0.08)
    client.policy("untouched", alpha=0)
    stream, path = Stream(client, "shop"), "/v1/adapters/semantic"
    tried = client.put(path, files=poor, params=DRY).json()
    assert [own["tenant"] for own in tried["impact"]] == ["default", "shop"]
    assert tried["impact"][1]["before"]["expected_coverage"] == before["expected_coverage"]
    unknown = {"calibration": "none", "expected_coverage": None, "warning": None}
    assert tried["impact"][1]["after"] == unknown | {"calibrating": True}

    assert client.put(path, files=poor).json()["impact"] == tried["impact"]
    assert client.settled("shop")["expected_coverage"] == 0
    assert {result["reason"] for result in stream.send(5)} == {"uncalibrated"}
    (back,) = client.post(f"{path}/rollback").json()["impact"][1:]
    assert back["after"] == tried["impact"][1]["before"]

    _, swap, table, rollback = history(client, "shop")
    assert [entry["action"] for entry in (swap, table, rollback)] == ["swap", "table", "rollback"]
    assert (swap["key"], swap["revision"]) == ("admin", before["revision"])
    assert "semantic went from version 1 to 2" in swap["cause"]
    assert swap["impact"]["after"] == tried["impact"][1]["after"]
    assert table["impact"]["after"]["expected_coverage"] == 0
    assert len(history(client, "untouched")) == 1


def test_while_a_table_is_made_no_other_mixs_coverage_is_shown(client, poor, monkeypatch):
    monkeypatch.setattr(client.service.calibrator, "_plans", list)  # No table is begun.
    client.upload("semantic", poor)
    tenant = client.get("/v1/tenants/default").json()
    assert (tenant["calibrating"], tenant["coverage_basis"]) == (True, "unknown")
    assert tenant["expected_coverage"] == 0
    assert ("trustlora_expected_rejection_ratio", "default") not in client.series()
    accepted = [result["decision"] == "accept" for result in Stream(client).send(200)]
    tenant = client.get("/v1/tenants/default").json()
    assert (tenant["coverage_basis"], tenant["expected_coverage"]) == (
        "observed",
        sum(accepted) / 200,
    )


def test_waiting_for_a_certificate_refuses_a_poor_swap_and_serves_on_meanwhile(client, poor):
    before = client.get("/v1/tenants/default").json()
    for query in (WAIT, WAIT | DRY):
        refused = client.put("/v1/adapters/semantic", files=poor, params=query)
        assert_refused(refused, 409, "Nothing changed", "default would not be certified")
        assert refused.json()["impact"][0]["after"]["expected_coverage"] == 0
    assert client.get("/v1/tenants/default").json() == before
    assert client.get("/v1/adapters/semantic").json()["version"] == 1
    assert len(history(client)) == 1


def test_a_change_that_waits_goes_live_certified_and_never_borrows(client, uploads):
    client.upload("night", uploads[0])
    stream, change = Stream(client), {"weights": {"night": 1}}
    with ThreadPoolExecutor() as pool:
        with held(client) as gate:
            waiting = pool.submit(client.patch, "/v1/tenants/default", json=change, params=WAIT)
            gate.reached.wait(120)
            assert client.get("/v1/tenants/default").json()["weights"] == {}
            client.policy("other")  # The wait holds no lock.
        while not waiting.done():
            assert stream.claim() == ("certified", None)
    reply = waiting.result().json()
    assert (reply["calibration"], reply["calibrating"], reply["revision"]) == (
        "certified",
        False,
        2,
    )
    swapped = client.put("/v1/adapters/night", files=uploads[1], params=WAIT).json()
    assert swapped["impact"][0]["after"]["calibration"] == "certified"


def test_a_wait_that_ends_early_changes_nothing(client):
    issued, path, change = client.issue("default"), "/v1/tenants/default", {"alpha": 0.33}
    with ThreadPoolExecutor() as pool:
        with held(client):
            late = client.patch(path, json=change, params=WAIT, headers={"X-Timeout": "0.5"})
            assert_refused(late, 504, "nothing changed", "again")
            headers, other = bearer(issued["key"]), {"alpha": 0.34}
            revoked = pool.submit(client.patch, path, json=other, params=WAIT, headers=headers)
            asked = client.service.calibrator._requested
            eventually(lambda: asked["tenant default"].plans[0].policy.alpha == 0.34)
            client.delete(f"{path}/keys/{issued['id']}").raise_for_status()
        assert_refused(revoked.result(), 401)
    assert client.get(path).json()["revision"] == 1


def test_a_wait_that_cannot_succeed_says_why(model_folder, model_with_images, tmp_path):
    path = "/v1/tenants/default"
    with serving(model_folder, tmp_path / "a") as client:
        assert_refused(client.patch(path, json={"alpha": 0.6}, params=WAIT), 409, "no table")
        assert_refused(client.patch(path, json={"threshold": 0.5}, params=WAIT), 409, "promises")
        assert_refused(client.patch(path, json={}, params={"wait": "soon"}), 422, "certified")

    def fail(_):
        raise RuntimeError

    with serving(model_with_images, tmp_path / "b") as client, before_each_batch(client, fail):
        assert_refused(client.patch(path, json={"alpha": 0.6}, params=WAIT), 409, "no table")


def test_a_recalibration_is_previewed_and_only_a_failed_preview_counts_as_a_try(client):
    before, stream = client.policy(audit_rate=1), Stream(client)
    stream.label(stream.send(150))
    rows, path = stored(client), "/v1/tenants/default/recalibrate"
    tried = client.post(path, params=DRY).json()
    assert stored(client) == rows
    (impact,) = tried["impact"]
    assert impact["before"]["expected_coverage"] == before["expected_coverage"]
    assert impact["after"]["expected_coverage"] == tried["expected_coverage"]
    assert client.post(path).json()["impact"] == tried["impact"]
    assert "150 audited labels" in history(client)[-1]["cause"]

    stream.label(stream.send(150, confusing=0.5))
    assert_refused(client.post(path, params=DRY), 422, "do not prove")
    assert sum('INTO "recalibration_tries"' in line for line in stored(client)) == 1


def test_every_write_honours_a_dry_run_or_refuses_it(client, uploads):
    client.upload("night", uploads[0])
    client.upload("night", uploads[1])
    client.policy("shop", negate=["covariate"], audit_rate=1)
    key, stream = client.issue("shop")["id"], Stream(client, "shop")
    stream.label(stream.send(250))
    client.post("/v1/tenants/shop/recalibrate").raise_for_status()
    stream.label(stream.send(900, unknown=0.7))
    client.policy("plain")
    rows, honoured, refused = stored(client), set(), set()
    for template, methods in client.get("/openapi.json").json()["paths"].items():
        name = "night" if "/adapters" in template else "plain" if "tune" in template else "shop"
        path = template.format(name=name, adapter="covariate", id=key, version=1)
        if template.startswith("/v1/models") and not template.endswith(("improve", "certify")):
            continue  # They have a test of their own.
        for method in methods.keys() - {"get"}:
            is_upload = name == "night" and method == "put"
            content = {"files": uploads[2]} if is_upload else {"json": {"coverage": 0.5}}
            more = {"apply": "true"} if "tune" in path else {}
            reply = client.request(method, path, params=DRY | more, **content)
            if template.endswith("/explain"):  # It changes nothing in any case.
                continue
            if reply.is_success:
                assert (reply.status_code, reply.json()["dry_run"]) == (200, True)
                honoured.add(f"{method} {template.split('}', 1)[1]}")
            else:
                assert "dry" in reply.text, (method, path)
                assert reply.status_code == 422
                refused.add(template.rsplit("/", 1)[1])
            assert stored(client) == rows, (method, path)
    assert honoured == {
        *("put ", "patch ", "delete ", "post /rollback", "post /tune", "post /recalibrate"),
        *("put /negate/{adapter}", "delete /negate/{adapter}", "delete /calibration"),
        "delete /alarm",
    }
    assert refused >= {"keys", "{id}", "limits", "feedback", "predict", "infer"}


def test_a_misspelt_dry_run_is_never_taken_for_a_real_write(client):
    client.policy("shop")
    for query in ("dryrun=true", "dry=1", "dryRun=true", "dry_run=", "dry_run=true&dry_run=false"):
        assert_refused(client.delete(f"/v1/tenants/shop?{query}"), 422, "dry_run")
        assert client.get("/v1/tenants/shop").is_success


def test_a_dry_run_in_the_body_is_refused(client):
    client.policy("shop")
    for method, path in (("PATCH", ""), ("DELETE", ""), ("PUT", "/negate/semantic")):
        reply = client.request(method, f"/v1/tenants/shop{path}", json={"dry_run": True})
        assert_refused(reply, 422, "in the URL")
    assert client.get("/v1/tenants/shop").json()["revision"] == 1


def test_a_misspelt_wait_is_never_taken_for_no_wait(client):
    reply = client.patch("/v1/tenants/default?wait_for=certified", json={"alpha": 1})
    assert_refused(reply, 422, "?wait=certified")


def test_a_dry_run_of_a_creation_or_a_deletion_has_one_side(client):
    created = client.put("/v1/tenants/new", json={}, params=DRY)
    assert (created.json()["impact"][0]["before"], created.headers.get("etag")) == (None, None)
    assert_refused(client.get("/v1/tenants/new"), 404)
    assert not [key for key in client.series() if "new" in key]
    client.policy("new")
    assert client.delete("/v1/tenants/new", params=DRY).json()["impact"][0]["after"] is None
    assert client.delete("/v1/tenants/new?dry_run=false").status_code == 204


def test_a_policys_entry_in_the_history_says_what_changed_and_a_reply_can_be_sent_back(client):
    reply = client.patch("/v1/tenants/default", json={"alpha": 1, "max_risk": 0.2}).json()
    entry = history(client)[-1]
    assert entry["cause"] == "Its policy changed: alpha from 0.5 to 1.0, max_risk from 0.1 to 0.2."
    assert {"tenant": "default"} | entry["impact"] == reply["impact"][0]
    assert client.put("/v1/tenants/default", json=reply).json()["revision"] == reply["revision"]
    assert history(client)[-1] == entry


def test_calibrate_with_too_few_images_can_be_tried_and_made_to_refuse(
    client, model_with_images, tmp_path
):
    client.policy("shop", audit_rate=1, max_risk=0.09)
    stream = Stream(client, "shop")
    stream.label(stream.send(400))
    client.post("/v1/tenants/shop/recalibrate").raise_for_status()
    images = write_dataset(tmp_path / "few", per_class=8, unknowns=4, seed=77)
    data = ("--data", images / "data", "--unknown", images / "unknown", "--alpha-step", 1)
    command = ("calibrate", model_with_images, *data, "--tenant", "shop", "--state-dir", tmp_path)
    rows = stored(client)
    tried, refused = run_cli(*command, "--dry-run"), run_cli(*command, "--wait", "certified")
    assert (tried.code, refused.code, stored(client)) == (0, 1, rows)
    assert "every answer is rejected" in tried.err
    assert "Nothing changed" in refused.err

    manifest = (model_with_images / "model.json").read_bytes()
    assert run_cli("calibrate", model_with_images, *data, "--wait", "certified").code == 1
    assert run_cli("calibrate", model_with_images, *data, "--dry-run").code == 0
    assert json.loads(manifest) == json.loads((model_with_images / "model.json").read_bytes())

    made = run_cli(*command)
    assert (made.code, "lost its certificate" in made.err) == (0, True)
    eventually(lambda: client.get("/v1/tenants/shop").json()["calibrated_on"] == "tenant")
    entry = history(client, "shop")[-1]
    assert (entry["action"], entry["impact"]["after"]["expected_coverage"]) == ("calibrate", 0)


def test_a_dry_run_changes_no_model(client, good_version, other_model):
    client.push(other_model, "signs")
    client.push(good_version)
    client.promote(2)
    rows = stored(client)
    for method, path, content in (
        ("PUT", "new", {"content": zipped(good_version)}),
        ("POST", "default/promote", {"json": {"version": 1}}),
        ("POST", "default/rollback", {}),
        ("DELETE", "default/versions/1", {}),
        ("DELETE", "signs", {}),
    ):
        reply = client.request(method, f"/v1/models/{path}", params=DRY, **content)
        assert (reply.status_code, reply.json()["dry_run"], stored(client)) == (200, True, rows)
