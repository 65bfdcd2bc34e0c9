import pytest

from tests.support.running import assert_refused, eventually, serving

pytestmark = pytest.mark.on_ray
TUNE = "/v1/tenants/default/tune"


def test_tuning_shows_the_curve_and_changes_nothing_unless_asked(client):
    before = client.policy(alpha=0)
    reply = client.post(TUNE).json()
    assert [point["alpha"] for point in reply["curve"]] == [0, 0.25, 0.5, 0.75, 1]
    coverage = {point["alpha"]: point["expected_coverage"] for point in reply["curve"]}
    assert coverage[reply["alpha"]] == max(coverage.values()) > 0.5
    assert (reply["applied"], reply["tenant"]) == (False, before)


def test_applying_makes_a_certified_revision(client):
    client.policy(alpha=0.1)
    assert_refused(client.post(TUNE, params={"apply": True}, headers={"If-Match": '"1"'}), 412)
    reply = client.post(TUNE, params={"apply": True}).json()
    assert reply["tenant"] == client.get("/v1/tenants/default").json()
    assert (reply["tenant"]["alpha"], reply["tenant"]["calibration"]) == (
        reply["alpha"],
        "certified",
    )
    assert client.get("/v1/tenants/default/history").json()["revisions"][-1]["action"] == "tune"


def test_what_cannot_be_tuned_is_refused(client, uploads):
    assert_refused(client.post("/v1/tenants/nobody/tune"), 404)
    assert_refused(client.post(TUNE, params={"aply": True}), 422, "aply")
    client.policy(weights={"covariate": 0.5, "semantic": 0.5})
    assert_refused(client.post(TUNE), 409, "changes nothing")
    client.policy()
    client.upload("semantic", uploads[0])
    assert_refused(client.post(TUNE), 409, "trustlora calibrate")


def test_missing_tables_are_made_first(model_with_images, uploads, tmp_path):
    with serving(model_with_images, tmp_path) as client:
        client.upload("semantic", uploads[0])
        first = client.post(TUNE, params={"apply": True})
        assert (first.status_code, first.json()["applied"]) == (202, False)
        assert 1 in first.json()["pending"]
        assert first.headers["Retry-After"]
        eventually(lambda: client.post(TUNE).status_code == 200)
        assert len(client.post(TUNE).json()["curve"]) == 5
