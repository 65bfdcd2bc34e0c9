"""A shadow version, and the comparison of it with the live one."""

import numpy as np
import pytest
from scipy.stats import beta

from tests.support.running import assert_refused, eventually
from tests.support.traffic import Stream
from trustlora.inference import shadow


def compare(client, version=2):
    return client.get("/v1/models/default/compare", params={"version": version}).json()


def test_the_comparison_is_what_each_version_says_of_the_same_pictures(client, bad_version):
    client.push(bad_version)
    client.policy(coverage=0.8, audit_rate=1)
    assert compare(client)["verdict"] == "too_little"
    assert '"shadow": 2' in compare(client)["summary"]
    client.policy(coverage=0.8, audit_rate=1, shadow=2)
    stream = Stream(client)
    live = stream.send(150)
    staged = Stream(client).send(150, version=2)
    eventually(lambda: compare(client)["pictures"] == 150)
    stream.label(live[:10])
    assert "Label 20 more" in compare(client)["summary"]
    stream.label(live[10:])

    found = compare(client)
    assert (found["verdict"], found["labelled"]) == ("worse", 150)
    agreed = sum(one["label"] == other["label"] for one, other in zip(live, staged, strict=True))
    assert found["agreement"]["count"] == agreed < 120
    classes = {row["label"]: row for row in found["classes"]}
    for side, results in (("live", live), ("staged", staged)):
        accepted = np.array([own["decision"] == "accept" for own in results])
        wrong = np.array([own["label"] != own["truth"] for own in results])
        assert found[side]["accepted"]["count"] == accepted.sum()
        risk, errors = found[side]["accepted_errors"], (wrong & accepted).sum()
        assert (risk["count"], risk["total"]) == (errors, accepted.sum())
        assert risk["high"] == pytest.approx(beta.ppf(0.975, errors + 1, accepted.sum() - errors))
        green = np.array([own["truth"] == "green" for own in results])
        assert classes["green"][side]["count"] == wrong[green].sum()
    assert classes["green"]["staged"]["share"] > 0.9
    assert classes[None]["live"]["share"] == 1
    assert_refused(client.get("/v1/models/default/compare?version=1"), 409, "serves default")


def test_a_shadow_sees_its_share_changes_no_answer_and_is_dropped_when_it_falls_behind(
    client, good_version, monkeypatch
):
    def seen(outcome):
        return client.series()["trustlora_shadow_images_total", outcome]

    client.push(good_version)
    client.policy("plain", audit_rate=0)
    client.policy(shadow=2, shadow_share=0.25, audit_rate=0)
    scores = [[own["score"] for own in Stream(client, t).send(200)] for t in ("default", "plain")]
    assert scores[0] == pytest.approx(scores[1], abs=0.01)
    eventually(lambda: compare(client)["pictures"] == seen("answered") > 20)
    assert (seen("answered") < 90, seen("dropped")) == (True, 0)
    assert Stream(client).counted() == 200

    monkeypatch.setattr(shadow, "_MOST_WAITING", 5)
    client.policy(shadow_share=1, audit_rate=0)
    Stream(client, seed=1).send(50)
    assert seen("dropped") == 45
