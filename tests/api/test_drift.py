import pytest

from tests.support.running import assert_refused, serving
from tests.support.traffic import Stream

STATISTICS = ("score_drift", "drift_alarm", "estimated_accuracy_ratio")


def gauges(client, tenant="default"):
    series = client.series()
    return [series.get((f"trustlora_{name}", tenant)) for name in STATISTICS]


def test_more_unknowns_raise_the_alarm_for_that_tenant_alone_and_it_clears(client):
    client.policy("other")
    stream, other = Stream(client), Stream(client, "other")
    assert gauges(client) == [None] * 3
    stream.send(500)
    distance, alarm, _ = gauges(client)
    assert (stream.drift, alarm) == (False, 0)
    assert distance < 0.1

    results = stream.send(500, unknown=0.4)
    other.send(150)
    distance, alarm, accuracy = gauges(client)
    assert (stream.drift, alarm, other.drift) == (True, 1, False)
    assert distance > 0.2
    assert accuracy == pytest.approx(sum(r["label"] == r["truth"] for r in results) / 500, abs=0.05)
    assert {"accept", "reject"} == {result["decision"] for result in results[-50:]}
    overview = client.get("/v1/stats", params={"limit": 1}).json()
    assert (overview["total"], overview["tenants"][0]["health"]) == (2, "drift")

    stream.send(500)
    assert (stream.drift, gauges(client)[1]) == (False, 0)


def test_on_drift_reject_sends_everything_to_people_until_it_clears(client):
    client.policy(on_drift="reject")
    stream = Stream(client)
    stream.send(250, unknown=1)
    for query in ({}, {"alpha": 0.25}):
        results = stream.send(20, unknown=0.3, **query)
        assert {r["decision"] for r in results} == {"reject"}
        assert {r["reason"] for r in results if r["score"] >= r["threshold"]} == {"drift"}
    client.patch("/v1/tenants/default", json={"max_risk": 0.15, "audit_rate": 0.5})
    assert "drift" in {result["reason"] for result in stream.send(10, unknown=0)}
    assert "accept" in {result["decision"] for result in stream.send(500, unknown=0)[-50:]}
    assert_refused(client.put("/v1/tenants/a", json={"on_drift": "stop"}), 422, "on_drift", "flag")


def test_clean_traffic_a_change_of_alpha_other_alphas_and_repeats_raise_none(client):
    stream = Stream(client)
    stream.send(500, unknown=0)
    stream.send(250, alpha=0.25)
    stranger, _ = stream.picture(unknown=1)
    assert not any(client.predict(*[stranger] * 60)["drift"] for _ in range(5))
    assert client.series()["trustlora_score_percentile_count", "default"] == 751
    for alpha in (1, 0.1):
        client.policy(alpha=alpha, allow_estimate=True)
        assert (stream.stats()["drift"]["images"], gauges(client)[1:]) == (500, [0, None])
        stream.send(500)
        assert not stream.drift


def test_once_the_new_traffic_is_stated_the_alarm_clears_within_a_window(client):
    stream = Stream(client)
    stream.send(500, unknown=0.5)
    assert stream.drift
    client.policy(coverage=0.4, traffic={"unknown": 0.5})
    stream.send(500, unknown=0.5)
    assert not stream.drift


def test_stats_count_what_was_answered_and_survive_a_restart(model_folder, tmp_path):
    with serving(model_folder, tmp_path) as client:
        stream = Stream(client)
        results = stream.send(120, unknown=0.3)
        expected = 1 - client.get("/v1/tenants/default").json()["expected_coverage"]
        client.patch("/v1/tenants/default", json={"alpha": 0.75}).raise_for_status()
        live = stream.stats()
    with serving(model_folder, tmp_path) as client:
        stats = [Stream(client).stats(span=span) for span in ("10m", "1h", "24h", "30d")]
        assert_refused(client.get("/v1/tenants/default/stats?span=1y"), 422, "span", "24h")
        assert_refused(client.get("/v1/tenants/nobody/stats"), 404, "nobody")
    reasons = [result["reason"] for result in results if result["reason"]]
    for each in (live, *stats):
        assert each["reasons"] == {reason: reasons.count(reason) for reason in reasons}
        assert each["totals"]["rejection_ratio"] == len(reasons) / 120
        assert each["totals"]["expected_rejection_ratio"] == pytest.approx(expected, abs=1e-4)
        assert sum(period["accepted"] + period["rejected"] for period in each["series"]) == 120
        assert [change["changed"] for change in each["changes"]] == [{"alpha": 0.75}]
        for row in each["labels"]:
            assert row["accepted"] + row["rejected"] == sum(
                r["label"] == row["label"] for r in results
            )


def test_a_deleted_tenant_leaves_no_series_counts_or_labels(client):
    client.policy("shop", audit_rate=1)
    stream = Stream(client, "shop")
    stream.label(stream.send(150))
    assert None not in gauges(client, "shop")
    client.delete("/v1/tenants/shop").raise_for_status()
    assert not [key for key in client.series() if "shop" in key]
    client.policy("shop", audit_rate=1)
    stats = stream.stats()
    assert (stats["totals"]["accepted"], stats["drift"]["images"]) == (0, 0)
    assert stream.label(stream.send(1))["labels"] == 1


def test_a_preview_is_the_patchs_reply_and_changes_nothing(client):
    change, before = {"alpha": 0.25, "max_risk": 0.2}, client.get("/v1/tenants/default").json()
    preview = client.post("/v1/tenants/default/preview", json=change).json()
    assert client.get("/v1/tenants/default").json() == before
    patched = client.patch("/v1/tenants/default", json=change).json()
    assert patched.items() >= (preview | {"revision": 2}).items()
    refused = client.post("/v1/tenants/default/preview", json={"max_risk": 1e-5})
    assert_refused(refused, 422, "cannot be certified")


def test_explaining_an_image_agrees_with_predicting_it_and_is_no_traffic(client):
    client.policy(alpha=0.6, coverage=0.8)
    image, _ = Stream(client).picture(unknown=0)
    reply = client.post("/v1/tenants/default/explain", content=image).json()
    assert Stream(client).stats()["totals"]["rejection_ratio"] is None
    assert [outcome["alpha"] for outcome in reply["by_alpha"]] == [0, 0.25, 0.5, 0.6, 0.75, 1]
    assert reply["result"] == reply["by_alpha"][3]
    for outcome in reply["by_alpha"]:
        (result,) = client.predict(image, alpha=outcome["alpha"])["results"]
        assert (result["score"], result["decision"]) == (outcome["score"], outcome["decision"])
    assert_refused(client.post("/v1/tenants/default/explain", content=b"text"), 422)
