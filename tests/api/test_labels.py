"""Policies that name labels."""

import pytest

from tests.support.pictures import samples
from tests.support.running import assert_refused, without_impact

pytestmark = pytest.mark.on_ray
IMAGES = samples(30)


def test_only_the_accepted_labels_pass_and_the_others_say_why(client):
    everything = client.policy("all", threshold=0.5)
    some = client.policy("some", threshold=0.5, accept_labels=["red"])
    assert some["expected_coverage"] == pytest.approx(everything["expected_coverage"] / 3, abs=0.05)
    free, limited = (client.predict(*IMAGES, tenant=name)["results"] for name in ("all", "some"))
    for before, after in zip(free, limited, strict=True):
        assert after["confidence"] == pytest.approx(before["confidence"], abs=1e-4)
        barred = before["decision"] == "accept" and before["label"] != "red"
        assert after["reason"] == ("label" if barred else before["reason"])
    assert {result["reason"] for result in limited} >= {None, "label"}


def test_a_risk_is_certified_over_those_labels_and_null_lifts_the_limit(client):
    policy = client.policy(accept_labels=["red", "blue", "red"])
    assert (policy["accept_labels"], policy["calibration"]) == (["blue", "red"], "certified")
    lifted = client.patch("/v1/tenants/default", json={"accept_labels": None}).json()
    assert lifted["expected_coverage"] > policy["expected_coverage"]


def test_class_shares_move_the_expected_coverage_and_survive_a_patch(client):
    traffic = {"unknown": 0, "classes": {"red": 0.9}}
    policy = client.policy(threshold=0, accept_labels=["red"], traffic=traffic)
    assert policy["expected_coverage"] == pytest.approx(0.9, abs=0.08)
    patched = client.patch("/v1/tenants/default", json={"traffic": {"corrupted": 0}}).json()
    assert patched["traffic"] == traffic | {"corrupted": 0}
    again = client.put("/v1/tenants/default", json=patched).json()
    assert without_impact(again) == without_impact(patched)
    reset = client.patch("/v1/tenants/default", json={"traffic": {"classes": None}}).json()
    assert reset["traffic"] == {"corrupted": 0, "unknown": 0}


def test_a_policy_that_does_not_fit_the_labels_is_refused(client):
    for policy, words in [
        ({"accept_labels": ["purple"]}, "'purple', but the model's labels are blue, green, red"),
        ({"accept_labels": []}, "accept_labels"),
        ({"accept_labels": "red"}, "accept_labels"),
        ({"accept_labels": ["red"], "coverage": 0.9}, "of the answers have one of accept_labels"),
        ({"traffic": {"classes": {"purple": 0.5}}}, "traffic.classes names 'purple'"),
        ({"traffic": {"classes": {"red": 0.7, "blue": 0.7}}}, "add up to 1.4"),
        ({"traffic": {"classes": dict.fromkeys(["red", "blue", "green"], 0.2)}}, "not 0.6"),
        ({"traffic": {"classes": {"red": -1}}}, "traffic.classes.red"),
        ({"traffic": {"classes": {"red": 1}}, "max_risk": 0.005}, "scarcest"),
    ]:
        assert_refused(client.put("/v1/tenants/new", json=policy), 422, words)


def test_a_named_share_near_one_leaves_the_rest_to_the_others(client):
    def expected(**classes):
        traffic = {"unknown": 0, "corrupted": 0, "classes": classes}
        return client.policy(threshold=0, accept_labels=["blue"], traffic=traffic)[
            "expected_coverage"
        ]

    assert expected(red=0.99) - expected(red=1) == pytest.approx(0.005, abs=0.002)
    assert expected(red=0.33, blue=0.33, green=0.33) == pytest.approx(1 / 3, abs=0.03)
