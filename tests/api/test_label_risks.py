"""A budget for each label."""

import numpy as np

from tests.support.running import assert_refused
from tests.support.traffic import Stream
from trustlora.decision.rule import Rule
from trustlora.decision.traffic import Traffic

PATH = "/v1/tenants/default"


def test_the_parts_divide_the_labels_that_may_be_accepted():
    rule = Rule("max_risk", 0.1, "fused", Traffic(0, 0), False, (0, 1, 3), ((1, 0.02),))
    named, rest = rule.parts(5)
    assert (named[1].accept_labels, named[1].value) == ((1,), 0.02)
    assert (rest.accept_labels, rest.value) == ((0, 3), 0.1)


def test_a_label_gets_its_own_threshold_and_a_put_keeps_it(client):
    assert client.policy(max_risk=0.2, label_risks={"red": 0.05})["calibration"] == "certified"
    assert client.policy(max_risk=0.2)["label_risks"] == {"red": 0.05}
    stream = Stream(client)
    results, stats = stream.send(200, unknown=0.4), stream.stats()
    own, usual = stats["label_thresholds"]["red"], stats["score_threshold"]
    assert own > usual
    for result in results:
        assert result["threshold"] == (own if result["label"] == "red" else usual)
        assert (result["decision"] == "accept") == (result["score"] >= result["threshold"])
    assert any(r["label"] == "red" and usual <= r["score"] < own for r in results)


def test_a_budget_that_cannot_act_or_be_kept_is_refused_by_name(client):
    for fields, *words in (
        ({"label_risks": {"red": 0.0005}}, "label_risks 0.0005 for red", "images"),
        ({"label_risks": {"pink": 0.01}}, "pink", "labels are"),
        ({"label_risks": {"red": 0.5}}, "over max_risk"),
        ({"label_risks": {"red": 0.05}, "coverage": 0.5}, "needs max_risk"),
        ({"label_risks": {"red": 0.05}, "accept_labels": ["blue"]}, "leaves out"),
    ):
        assert_refused(client.patch(PATH, json=fields), 422, *words)


def test_errors_under_one_label_break_its_budget_though_the_whole_holds(client):
    client.policy(max_risk=0.3, label_risks={"red": 0.05}, audit_rate=1)
    stream = Stream(client)
    results = stream.send(300, unknown=0)
    for result in [r for r in results if r["label"] == "red"][::3]:
        result["truth"] = "blue"
    assert np.mean([r["label"] != r["truth"] for r in results]) < 0.15
    stream.label(results)
    assert stream.claim() == ("estimated", "broken")
    audit, said = stream.stats()["audit"], [r for r in results if r["label"] == "red"]
    wrong = [r["truth"] != "red" for r in said if r["decision"] == "accept"]
    red = audit["by_label"]["red"]
    assert (red["accepted_labels"], red["accepted_errors"]) == (len(wrong), sum(wrong))
    assert (red["max_risk"], red["verdict"], audit["verdict"]) == (0.05, "broken", "broken")
    assert client.patch(PATH, json={"label_risks": None}).json()["warning"] is None
    assert stream.stats()["audit"]["by_label"] == {}


def test_the_audit_holds_only_when_each_labels_budget_does(client):
    client.policy(max_risk=0.3, label_risks={"red": 0.05}, audit_rate=1)
    stream = Stream(client)
    assert stream.stats()["audit"]["by_label"]["red"]["verdict"] == "undecided"
    stream.label([r | {"truth": r["label"]} for r in stream.send(60, unknown=0)])
    audit = stream.stats()["audit"]
    assert audit["accepted_error_high"] < 0.3
    assert audit["verdict"] == audit["by_label"]["red"]["verdict"] == "undecided"
    assert audit["labels_needed"] > audit["by_label"]["red"]["labels_needed"]
    stream.label([r | {"truth": r["label"]} for r in stream.send(400, unknown=0)])
    audit = stream.stats()["audit"]
    assert audit["verdict"] == audit["by_label"]["red"]["verdict"] == "holds"
