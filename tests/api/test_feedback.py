import random
from datetime import UTC, datetime

import numpy as np
import pytest

from tests.support.running import assert_refused, run_cli, serving
from tests.support.traffic import Stream, accepted_error

pytestmark = pytest.mark.on_ray
RECALIBRATE = "/v1/tenants/default/recalibrate"


def give(client, *items, **headers):
    return client.post("/v1/feedback", json={"items": items}, headers=headers).json()


def codes(reply):
    return [result.get("error", {}).get("code") for result in reply["results"]]


def test_bad_items_are_refused_one_by_one_and_the_others_count(client, model_folder, tmp_path):
    for name in ("shop", "other", "gone", "reborn"):
        client.policy(name, audit_rate=1)
    own, other, gone, reborn = (
        Stream(client, n).send(1)[0]["id"] for n in ("shop", "other", "gone", "reborn")
    )
    for name in ("gone", "reborn"):
        client.delete(f"/v1/tenants/{name}")
    client.policy("reborn")
    with serving(model_folder, tmp_path / "elsewhere") as elsewhere:
        (stranger,) = Stream(elsewhere).send(1)
    items = {
        "invalid_id": [{"id": id, "label": "red"} for id in (own[:-2], stranger["id"], "", "é")],
        "stale_id": [{"id": id, "label": "red"} for id in (gone, reborn)],
        "unknown_label": [{"id": own, "label": label} for label in ("Red", "", "<b>")],
        "invalid_input": [
            {"id": own},
            {"id": own, "label": 1},
            {"id": own, "label": None, "x": 1},
            7,
        ],
        None: [{"id": own, "label": None}, {"id": other, "label": "red"}],
    }
    reply = give(client, *(item for group in items.values() for item in group))
    assert codes(reply) == [code for code, group in items.items() for _ in group]
    assert (reply["recorded"], reply["refused"]) == (2, 13)
    assert {name: audit["labels"] for name, audit in reply["audits"].items()} == {
        "shop": 1,
        "other": 1,
    }
    assert codes(give(client, *items[None], **{"X-Tenant": "shop"})) == [None, "foreign_id"]


def test_a_body_that_is_no_list_of_items_is_refused_whole(client):
    for body in ({}, {"items": {}}, {"id": "a", "label": "red"}, [], {"items": [], "more": 1}):
        assert_refused(client.post("/v1/feedback", json=body), 422, "body must be")
    assert_refused(client.post("/v1/feedback", json={"items": [0] * 5001}), 413, "5,000")
    odd = client.post("/v1/feedback", content=rb'{"items": [{"id": "\ud800", "\udc00": NaN}]}')
    assert codes(odd.json()) == ["invalid_input"]
    assert give(client)["recorded"] == 0


def test_the_last_label_wins_and_ids_and_labels_outlast_a_restart(model_folder, tmp_path):
    with serving(model_folder, tmp_path) as client:
        client.policy(audit_rate=1, coverage=1)
        first, second = Stream(client).send(2)
        right, wrong = ({"id": first["id"], "label": label} for label in (first["label"], None))
        for items, errors in (([right, wrong], 1), ([wrong], 1), ([wrong, right], 0)):
            audit = give(client, *items)["audits"]["default"]
            assert (audit["accepted_labels"], audit["accepted_errors"]) == (1, errors)
    with serving(model_folder, tmp_path) as client:
        audit = give(client, {"id": second["id"], "label": None})["audits"]["default"]
        assert (audit["accepted_labels"], audit["accepted_errors"]) == (2, 1)


@pytest.mark.one_replica
def test_labelling_every_rejection_but_only_audited_acceptances_biases_nothing(client):
    random.seed(0)
    client.policy(audit_rate=0.25)
    stream = Stream(client)
    results = stream.send(3000, unknown=0.2)
    audited = [result for result in results if result["audit"]]
    assert len(audited) / 3000 == pytest.approx(0.25, abs=0.03)
    complaints = [r for r in results if r["decision"] == "reject" or r["label"] != r["truth"]]
    audit = stream.label(complaints + audited)
    assert audit["accepted_error"] == pytest.approx(accepted_error(audited))
    assert audit["accepted_error_low"] < accepted_error(results) < audit["accepted_error_high"]
    series = client.series()
    assert series["trustlora_accepted_error_ratio", "default"] == audit["accepted_error"]
    assert (
        series["trustlora_calibration_error_ratio", "default"] == audit["calibration_error"] < 0.15
    )


@pytest.mark.one_replica
def test_labels_show_a_fault_that_scores_cannot(client):
    client.policy(audit_rate=1)
    stream = Stream(client)
    assert stream.stats()["audit"]["labels_needed"] == 36
    assert ("trustlora_risk_alarm", "default") not in client.series()
    assert stream.label(stream.send(120, confusing=0.4))["verdict"] == "broken"
    assert (stream.drift, stream.stats()["health"]) == (False, "broken")
    assert client.series()["trustlora_risk_alarm", "default"] == 1


def test_after_recalibrating_on_shifted_traffic_the_promise_holds_again(model_folder, tmp_path):
    with serving(model_folder, tmp_path) as client:
        client.policy(audit_rate=1)
        stream = Stream(client)
        stream.label(stream.send(600))
        shifted = stream.send(1000, unknown=0.7)
        assert accepted_error(shifted) > 0.15
        assert (stream.label(shifted)["verdict"], stream.drift) == ("broken", True)

        reply = client.post(RECALIBRATE).json()
        assert (reply["calibration"], reply["calibrated_on"]) == ("certified", "feedback")
        assert reply["labels_used"] == pytest.approx(1000, abs=60)
        assert reply["labels_used"] + reply["labels_passed_over"] == 1600
        assert client.put("/v1/tenants/default", json=reply).json()["revision"] == reply["revision"]
        stream.label(shifted)
        assert_refused(client.post(RECALIBRATE), 422, "has 0 unused")

        later = stream.send(1500, unknown=0.7)
        assert accepted_error(later) <= 0.1
        accepted = np.mean([result["decision"] == "accept" for result in later])
        assert accepted == pytest.approx(reply["expected_coverage"], abs=0.05)
        assert (stream.label(later)["verdict"] != "broken", stream.drift) == (True, False)
        assert stream.stats()["changes"][-1]["action"] == "recalibrate"
    assert (
        f"{reply['expected_coverage']:.0%}"
        in run_cli("check", model_folder, "--state-dir", tmp_path).out
    )
    with serving(model_folder, tmp_path) as client:
        assert Stream(client).send(1)[0]["threshold"] == later[0]["threshold"]
        for change, source in (
            ({"max_risk": 0.2, "traffic": {"unknown": 0.2}}, "feedback"),
            ({"alpha": 1}, "model"),
            ({"alpha": 0.5}, "feedback"),
        ):
            assert (
                client.patch("/v1/tenants/default", json=change).json()["calibrated_on"] == source
            )
        assert client.delete("/v1/tenants/default/calibration").json()["calibrated_on"] == "model"


def test_a_refused_recalibration_says_what_it_takes_and_uses_up_no_label(client):
    before, stream = client.policy(audit_rate=1), Stream(client)
    stream.label(stream.send(40))
    assert_refused(client.post(RECALIBRATE), 422, "has 40 unused", "60 more")
    stream.label(stream.send(100, alpha=0.25))
    assert_refused(client.post(RECALIBRATE), 422, "has 40 unused")
    stream.label(stream.send(300, confusing=0.5))
    assert_refused(client.post(RECALIBRATE), 422, "do not prove", "No label was used up")
    assert_refused(client.post(RECALIBRATE, headers={"If-Match": '"1"'}), 412)
    assert_refused(client.post(RECALIBRATE, params={"since": "yesterday"}), 422, "since")
    assert client.get("/v1/tenants/default").json()["revision"] == before["revision"]
    since = datetime.now(UTC).isoformat()
    stream.label(stream.send(400))
    assert client.post(RECALIBRATE, params={"since": since}).json()["labels_used"] == 400


def test_labels_that_leave_out_the_rejected_or_repeat_an_image_certify_nothing(client):
    client.policy(audit_rate=1)
    stream = Stream(client)
    image, truth = stream.picture(unknown=0)
    for _ in range(3):
        stream.label([r | {"truth": truth} for r in client.predict(*[image] * 50)["results"]])
    assert_refused(client.post(RECALIBRATE), 422, "has 1 unused")
    results = stream.send(500, unknown=0.15)
    rejected = [result for result in results if result["decision"] == "reject"]
    stream.label([result for result in results if result not in rejected[::2]])
    assert_refused(client.post(RECALIBRATE), 422, "Label the rejected ones too")
    stream.label(rejected)
    assert client.post(RECALIBRATE).json()["labels_used"] <= 501


def test_labels_without_errors_leave_confidence_as_it_was(client):
    client.policy(audit_rate=1, threshold=0.9)
    stream = Stream(client)
    stranger, _ = stream.picture(unknown=1)
    before = client.predict(stranger)["results"][0]["confidence"]
    stream.label([result | {"truth": result["label"]} for result in stream.send(200, unknown=0)])
    assert_refused(client.post(RECALIBRATE), 422, "as many wrong answers")
    client.policy(audit_rate=1, coverage=0.9)
    client.post(RECALIBRATE).raise_for_status()
    assert client.predict(stranger)["results"][0]["confidence"] == pytest.approx(before)


def test_labels_certify_a_mix_that_has_no_table_until_it_is_swapped(client, uploads):
    client.upload("extra", uploads[0])
    assert client.policy(weights={"extra": 1}, audit_rate=1)["calibration"] == "none"
    stream = Stream(client)
    stream.label(stream.send(500))
    assert client.post(RECALIBRATE).json()["calibration"] == "certified"
    client.upload("extra", uploads[1])
    assert client.get("/v1/tenants/default").json()["calibration"] == "none"
