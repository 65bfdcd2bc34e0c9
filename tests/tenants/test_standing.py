"""No reply says `certified` against the evidence: in one process, across restarts and replicas."""

from datetime import UTC, datetime
from unittest import mock

import numpy as np
import pytest

from tests.support import pictures
from tests.support.running import assert_refused, bearer, eventually, run_cli, serving
from tests.support.sites import KINDS, open_site
from tests.support.traffic import Stream, accepted_error
from trustlora.errors import Unavailable

TENANT, RECALIBRATE = "tenants/default", "tenants/default/recalibrate"
CERTIFIED, DRIFT, BROKEN = ("certified", None), ("estimated", "drift"), ("estimated", "broken")


# Each of these also takes many steps within one process.
@pytest.fixture(params=KINDS[1:])
def site(request, model_folder, tmp_path):
    with open_site(request, request.param, model_folder, tmp_path) as site:
        site.policy(audit_rate=1)
        yield site


@pytest.fixture
def stream(site):
    return Stream(site)


def shown(client):
    """What the tenant's own page and Prometheus say."""
    tenant, series = client.get("/v1/tenants/default").json(), client.series()
    warnings = [key[1:] for key in series if key[0] == "trustlora_warning"]
    assert series["trustlora_certified", "default"] == (tenant["calibration"] == "certified")
    assert warnings == [tuple(sorted(["default", w])) for w in [tenant["warning"]] if w]
    return tenant["calibration"], tenant["warning"]


def break_by_labels(stream, **query):
    """Errors that no score shows."""
    results = stream.send(120, unknown=0, confusing=0.45, **query)
    assert stream.label(results)["verdict"] == "broken"
    return results


def test_a_drift_alarm_outlasts_edits_and_swaps_and_ends_when_the_traffic_recovers(
    site, stream, uploads
):
    site.policy(on_drift="reject")
    stream.send(250, unknown=0.9)
    assert (stream.reply["calibration"], stream.reply["warning"]) == DRIFT
    site.move()
    for method, path, content, expected in (
        ("PATCH", TENANT, {"json": {"alpha": 0.75}}, DRIFT),
        ("PATCH", TENANT, {"json": {"alpha": 0.5, "traffic": {"unknown": 0.11}}}, DRIFT),
        ("PUT", f"{TENANT}/negate/covariate", {}, DRIFT),
        ("DELETE", f"{TENANT}/negate/covariate", {}, DRIFT),
        ("PUT", "adapters/semantic", {"files": uploads[0]}, ("none", "drift")),
        ("POST", "adapters/semantic/rollback", {}, DRIFT),
    ):
        site.change(method, path, **content)
        assert shown(site) == expected
        assert {result["decision"] for result in stream.send(5, unknown=0)} == {"reject"}
    assert stream.claim(alpha=1) == DRIFT
    assert stream.stats()["drift"]["since"] is not None

    stream.send(100)
    assert stream.claim() == DRIFT
    stream.send(500)
    site.move()
    assert stream.claim() == shown(site) == CERTIFIED


def test_traffic_at_another_alpha_counts_for_drift_and_for_the_audit(site, stream):
    stream.send(250, unknown=0.9, alpha=0.75)
    site.move()
    assert stream.claim() == DRIFT
    site.change("DELETE", f"{TENANT}/alarm")
    assert stream.claim() == CERTIFIED
    break_by_labels(stream, alpha=0.75)
    site.move()
    assert stream.claim() == stream.claim(alpha=0.25) == BROKEN


def test_a_broken_audit_outlasts_edits_and_late_labels_count(site, stream):
    late = stream.send(40, unknown=0, confusing=0.45)
    break_by_labels(stream)
    site.move()
    assert stream.claim() == shown(site) == BROKEN
    before = stream.stats()["audit"]

    site.change("PATCH", TENANT, json={"max_risk": 0.099})
    audit = stream.stats()["audit"]
    assert (audit["verdict"], audit["labels"]) == ("broken", before["labels"])
    assert stream.label(late)["labels"] == before["labels"] + 40
    for change in ({"max_risk": 0.6}, {"coverage": 0.5}, {"max_risk": 0.1, "alpha": 1}):
        site.change("PATCH", TENANT, json=change)
        assert stream.claim() == BROKEN
        assert site.series()["trustlora_risk_alarm", "default"] == 1


def test_on_broken_rejects_until_newer_labels_take_the_evidence_back(site, stream):
    site.change("PATCH", TENANT, json={"on_broken": "reject"})
    assert site.policy(audit_rate=1)["on_broken"] == "reject"
    assert stream.label(stream.send(40, unknown=0, confusing=0.6))["verdict"] == "broken"
    site.move()
    assert site.get(f"/v1/{TENANT}").json()["expected_coverage"] == 0
    results = stream.send(600, unknown=0)
    assert {r["reason"] for r in results if r["score"] >= r["threshold"]} == {"broken"}
    assert stream.label(results)["verdict"] != "broken"
    site.move()
    assert stream.claim() == CERTIFIED


@pytest.mark.parametrize("way_out", ["swap", "tune", "delete"])
def test_leaving_a_recalibration_brings_the_earlier_evidence_back(site, stream, uploads, way_out):
    if way_out == "tune":  # From the worst α, so that tuning has somewhere to go.
        curve = site.post(f"/v1/{TENANT}/tune").json()["curve"]
        worst = min(curve, key=lambda point: point["expected_coverage"])["alpha"]
        site.change("PATCH", TENANT, json={"alpha": worst})
    assert stream.label(stream.send(800, unknown=0.7))["verdict"] == "broken"
    site.move()
    site.change("POST", RECALIBRATE)
    assert stream.claim() == shown(site) == CERTIFIED
    assert stream.reply["calibrated_on"] == "feedback"
    assert stream.label(stream.send(200, unknown=0.7))["verdict"] != "broken"
    assert stream.claim(alpha=0.6) == BROKEN

    if way_out == "swap":
        site.change("PUT", "adapters/semantic", files=uploads[0])
        assert stream.claim() == ("none", "broken")
        site.change("POST", "adapters/semantic/rollback")
        assert stream.claim() == CERTIFIED
        return
    if way_out == "tune":
        site.change("POST", f"{TENANT}/tune?apply=true")
    else:
        site.change("DELETE", f"{TENANT}/calibration")
    assert stream.claim() == shown(site) == BROKEN
    assert (stream.reply["calibrated_on"], stream.drift) == ("model", True)


def test_correcting_the_labels_of_a_recalibration_withdraws_it(site, stream):
    results = stream.send(400, unknown=0, confusing=0.4)
    stream.label([result | {"truth": result["label"]} for result in results])
    assert site.change("POST", RECALIBRATE)["calibration"] == "certified"
    stream.label(results)
    site.move()
    assert stream.claim() == BROKEN
    assert stream.reply["calibrated_on"] == "model"
    entry = site.get(f"/v1/{TENANT}/history").json()["revisions"][-1]
    assert entry["action"] == "withdraw_recalibration"
    assert entry["impact"]["before"]["calibration"] == "certified"


def test_one_picture_labelled_900_times_is_one_observation(site, stream):
    break_by_labels(stream)
    before = stream.stats()["audit"]["labels"]
    image = pictures.encode(pictures.known("red", np.random.default_rng(5)))
    for number in range(18):
        results = site.predict(*[image] * 50)["results"]
        audit = stream.label([result | {"truth": result["label"]} for result in results])
        if number == 8:
            site.move()
    assert results[0]["decision"] == "accept"
    assert (audit["verdict"], audit["labels"]) == ("broken", before + 1)


def test_frames_of_one_scene_certify_nothing_and_are_named(site, stream):
    random = np.random.default_rng(3)
    scene = pictures.known("red", random)
    for _ in range(3):
        site.move()
        for _ in range(2):
            frames = [pictures.encode(pictures.another_frame(scene, random, 2)) for _ in range(50)]
            reply = site.predict(*frames)
            stream.label([result | {"truth": "red"} for result in reply["results"]])
    assert (reply["calibration"], reply["warning"]) == ("certified", "repeats")
    assert stream.stats()["health"] == "repeats"
    assert site.delete(f"/v1/{TENANT}/alarm").json()["warning"] == "repeats"
    assert 1 <= stream.stats()["audit"]["labels"] <= 5
    assert_refused(site.post(f"/v1/{RECALIBRATE}"), 422, "distinct")
    stream.send(25)
    assert stream.claim() == CERTIFIED


def test_a_healthy_tenant_stays_certified_through_edits_and_a_poor_adapter(site, stream, uploads):
    for change in ({"max_risk": 0.3}, {"max_risk": 0.06}, {"alpha": 1}, {"alpha": 0.5}):
        site.change("PATCH", TENANT, json=change)
        assert stream.label(stream.send(200))["verdict"] != "broken"
        assert stream.claim() == CERTIFIED
    # Trouble under a mix that has no table may be that mix's own, so it ends with the mix.
    site.change("PUT", "adapters/semantic", files=uploads[0])
    stream.label(stream.send(250, unknown=0.9))
    assert stream.claim() == ("none", "drift")
    site.change("POST", "adapters/semantic/rollback")
    assert stream.claim() == shown(site) == CERTIFIED


def test_a_person_ends_both_alarms_and_the_history_says_who(site, stream):
    key = site.issue("default")
    earlier = stream.send(300, unknown=0.9)
    assert (stream.label(earlier[:200])["verdict"], stream.drift) == ("broken", True)
    site.move()
    (impact,) = site.change("DELETE", f"{TENANT}/alarm", headers=bearer(key["key"]))["impact"]
    assert (impact["before"]["warning"], impact["after"]["warning"]) == ("broken", None)
    assert stream.label(earlier[200:])["labels"] == 0
    assert stream.claim() == CERTIFIED
    entry = site.get(f"/v1/{TENANT}/history").json()["revisions"][-1]
    assert (entry["action"], entry["key"]) == ("end_alarm", key["id"])
    stream.send(250, unknown=0.9)
    site.move()
    assert stream.claim() == DRIFT


def test_a_tighter_budget_is_not_certified_against_labels_that_disprove_it(client):
    client.policy(audit_rate=1, max_risk=0.4)
    stream = Stream(client)
    assert stream.label(stream.send(400, unknown=0, confusing=0.25))["verdict"] != "broken"
    careful = client.patch(f"/v1/{TENANT}?wait=certified", json={"max_risk": 0.08})
    assert_refused(careful, 409, "audited labels of default")
    assert client.policy(audit_rate=1, max_risk=0.08)["warning"] == "broken"
    assert stream.claim(alpha=1) == BROKEN
    assert client.policy(audit_rate=1, max_risk=0.08, alpha=0.75)["warning"] == "broken"
    assert client.policy(audit_rate=1, max_risk=0.4)["warning"] is None


@pytest.mark.parametrize("recalibrates_first", [False, True])
def test_a_recalibration_does_not_answer_later_errors_at_another_alpha(client, recalibrates_first):
    client.policy(audit_rate=1)
    stream, path = Stream(client), f"/v1/{RECALIBRATE}"
    stream.label(stream.send(400))
    if recalibrates_first:
        client.post(path).raise_for_status()
    stream.label(stream.send(120, unknown=0, confusing=0.6, alpha=0.75))
    if not recalibrates_first:
        assert_refused(client.post(path, params={"wait": "certified"}), 409, "audited labels")
        client.post(path).raise_for_status()
    assert (stream.claim(), stream.reply["calibrated_on"]) == (BROKEN, "feedback")
    assert client.delete(f"/v1/{TENANT}/alarm").json()["calibration"] == "certified"


def test_errors_under_a_borrowed_table_still_count_when_the_mix_gets_its_own(
    model_with_images, uploads, tmp_path
):
    with serving(model_with_images, tmp_path) as client:
        client.policy(audit_rate=1)
        stream = Stream(client)
        with mock.patch.object(client.service.calibrator, "_plans", list):  # No table is begun.
            client.upload("semantic", uploads[0])
            stream.label(stream.send(80, unknown=0, confusing=0.7))
            assert stream.claim() == ("none", "broken")
        assert client.settled()["warning"] == "broken"
        assert stream.claim() == BROKEN
        entry = client.get(f"/v1/{TENANT}/history").json()["revisions"][-1]
        assert (entry["action"], entry["impact"]["before"]["calibration"]) == ("table", "none")


def test_a_recalibration_on_labels_from_before_the_shift_ends_no_alarm(client):
    client.policy(audit_rate=1)
    stream, long_ago = Stream(client), datetime(2020, 1, 1, tzinfo=UTC).isoformat()
    stream.label(stream.send(600))
    stream.send(300, unknown=0.9)
    reply = client.post(f"/v1/{RECALIBRATE}", params={"since": long_ago}).json()
    assert (reply["calibrated_on"], reply["calibration"], reply["warning"]) == ("feedback", *DRIFT)
    stream.send(550)
    assert stream.claim() == CERTIFIED


def test_corrected_labels_that_still_certify_give_a_stricter_threshold(client):
    client.policy(audit_rate=1)
    stream = Stream(client)
    results = stream.send(800, unknown=0.5)
    stream.label([result | {"truth": result["label"]} for result in results])
    client.post(f"/v1/{RECALIBRATE}").raise_for_status()
    assert accepted_error(stream.send(200, unknown=0.5)) > 0.3
    stream.label(results)
    assert accepted_error(stream.send(500, unknown=0.5)) <= 0.1
    assert (stream.reply["calibration"], stream.reply["calibrated_on"]) == ("certified", "feedback")


def test_check_fails_on_a_broken_audit_and_the_other_faces_show_it(model_folder, tmp_path):
    with serving(model_folder, tmp_path) as client:
        client.policy(audit_rate=1)
        stream = Stream(client)
        break_by_labels(stream)
        image, _ = stream.picture(unknown=0)
        explained = client.post(f"/v1/{TENANT}/explain", content=image).json()
        assert {(o["calibration"], o["warning"]) for o in explained["by_alpha"]} == {BROKEN}
        checked = run_cli("check", model_folder, "--state-dir", tmp_path)
        assert (checked.code, "budget broken" in checked.out) == (1, True)
        client.delete(f"/v1/{TENANT}/alarm").raise_for_status()
        assert run_cli("check", model_folder, "--state-dir", tmp_path).code == 0


def test_an_alarm_raised_during_an_outage_holds_and_is_stored_afterwards(
    model_folder, tmp_path, monkeypatch
):
    def fail(*_):
        raise Unavailable("The disk is full.")

    with serving(model_folder, tmp_path) as client:
        stream, store = Stream(client), client.service.tenants.monitors.store
        with monkeypatch.context() as patch:
            patch.setattr(store, "write", fail)
            stream.send(250, unknown=0.9)
            assert (stream.claim(), store.read()) == (DRIFT, {})
        eventually(store.read)
    with serving(model_folder, tmp_path) as client:
        assert Stream(client).claim() == DRIFT


def test_a_new_tenant_of_a_deleted_ones_name_has_none_of_its_evidence(site):
    site.policy("shop", audit_rate=1)
    stream = Stream(site, "shop")
    stream.label(stream.send(250, unknown=0.9))
    site.move()
    site.delete("/v1/tenants/shop").raise_for_status()
    site.move()
    site.policy("shop")
    site.move()
    assert stream.claim() == CERTIFIED
