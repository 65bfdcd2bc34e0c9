import json
import sqlite3

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.pictures import samples
from tests.support.running import assert_refused, serving, without_impact
from trustlora.tenants.policy import Policy

pytestmark = pytest.mark.on_ray
IMAGES = samples(6)
DEFAULT = "/v1/tenants/default"


def test_put_creates_from_the_defaults_and_resets_what_it_omits(client):
    created = client.put("/v1/tenants/shop", json={"alpha": 0.25, "audit_rate": 0.5})
    assert (created.status_code, created.headers["ETag"]) == (201, '"1"')
    assert created.json()["traffic"] == {"corrupted": 0.3, "unknown": 0.1}
    replaced = client.put("/v1/tenants/shop", json={"coverage": 0.5})
    assert replaced.status_code == 200
    expected = {"alpha": 0.5, "audit_rate": 0.01, "max_risk": None, "coverage": 0.5, "revision": 2}
    assert replaced.json().items() >= expected.items()
    assert [t["name"] for t in client.get("/v1/tenants").json()["tenants"]] == ["default", "shop"]


def test_patch_keeps_what_it_omits_and_null_resets(client):
    client.patch(DEFAULT, json={"alpha": 0.75, "threshold": 0.9, "traffic": {"corrupted": 0.5}})
    reply = client.patch(DEFAULT, content='{"traffic": {"unknown": 0}}').json()
    assert (reply["alpha"], reply["threshold"], reply["max_risk"]) == (0.75, 0.9, None)
    assert reply["traffic"] == {"corrupted": 0.5, "unknown": 0}
    reply = client.patch(DEFAULT, json={"alpha": None, "threshold": None}).json()
    assert (reply["alpha"], reply["threshold"], reply["max_risk"]) == (0.5, None, 0.1)


def test_a_reply_can_be_put_back_and_changing_nothing_makes_no_revision(client):
    reply = client.policy("shop", alpha=0.3, coverage=0.6)
    assert without_impact(client.put("/v1/tenants/shop", json=reply).json()) == reply


def test_a_change_applies_to_the_next_request_and_to_that_tenant_alone(client):
    client.policy("other")
    before = client.scores(*IMAGES)
    changed = client.patch(DEFAULT, json={"alpha": 0}).json()
    reply = client.predict(*IMAGES)
    assert (reply["revision"], reply["alpha"], reply["mix"]) == (2, 0, changed["mix"])
    assert client.scores(*IMAGES) != before
    assert client.scores(*IMAGES, tenant="other") == before


def test_each_answer_says_where_its_threshold_stands(client):
    cases = [
        ({"alpha": 0.75}, "certified"),
        ({"weights": {"covariate": 0.25, "semantic": 0.75}}, "certified"),
        ({"coverage": 0.8}, "certified"),
        ({"alpha": 0.7}, "estimated"),
        ({"max_risk": 0.001, "allow_estimate": True}, "estimated"),
        ({"weights": {"semantic": 0.7}}, "none"),
        ({"alpha": 0.4, "negate": ["semantic"], "coverage": 0.5}, "none"),
        ({"threshold": 0.9}, "none"),
    ]
    for number, (policy, calibration) in enumerate(cases):
        assert client.policy(name := f"t{number}", **policy)["calibration"] == calibration, policy
        assert client.predict(IMAGES[0], tenant=name)["calibration"] == calibration, policy


def test_between_tables_the_nearest_threshold_serves(client):
    def threshold(alpha):
        return client.predict(IMAGES[0], alpha=alpha)["results"][0]["threshold"]

    assert threshold(0.7) == threshold(0.75) != threshold(0.6) == threshold(0.5)


def test_undoing_a_negation_restores_the_answers_exactly(client):
    client.policy(coverage=0.8)
    before = client.scores(*IMAGES)
    negated = without_impact(client.put(f"{DEFAULT}/negate/semantic").json())
    assert negated["coefficients_in_use"] == {"covariate": 0.5, "semantic": -0.5}
    assert negated["calibration"] == "certified"
    assert without_impact(client.put(f"{DEFAULT}/negate/semantic").json()) == negated
    assert client.scores(*IMAGES) != before
    assert client.delete(f"{DEFAULT}/negate/semantic").json()["negate"] == []
    assert client.scores(*IMAGES) == before
    assert_refused(client.put(f"{DEFAULT}/negate/nothing"), 404, "nothing")

    history = client.get(f"{DEFAULT}/history").json()["revisions"]
    assert [(change["revision"], change["action"]) for change in history] == [
        (1, "create"), (2, "replace"), (3, "negate"), (4, "unnegate"),
    ]  # fmt: skip
    assert history[2]["policy"]["negate"] == ["semantic"]
    assert history[2]["created_at"].endswith("Z")


def test_if_match_guards_every_write_even_across_deletion(client):
    old = {"If-Match": client.put("/v1/tenants/shop").headers["ETag"]}
    assert client.patch("/v1/tenants/shop", json={"alpha": 0}, headers=old).status_code == 200
    for method, path in [("PATCH", ""), ("PUT", ""), ("DELETE", ""), ("PUT", "/negate/semantic")]:
        response = client.request(method, f"/v1/tenants/shop{path}", headers=old)
        assert_refused(response, 412, "revision 2")
    assert client.delete("/v1/tenants/shop", headers={"If-Match": "*"}).status_code == 204
    assert_refused(client.get("/v1/tenants/shop/history"), 404, "shop")
    assert_refused(client.put("/v1/tenants/shop", headers=old), 412, "does not exist")
    client.policy("shop")
    assert_refused(client.patch("/v1/tenants/shop", headers=old), 412)
    assert len(client.get("/v1/tenants/shop/history").json()["revisions"]) == 1


BAD_POLICIES = [
    ('{"alpha": 2}', "alpha"),
    ('{"alpha": NaN}', "alpha"),
    ('{"alpha": 1e999}', "alpha"),
    ('{"alpha": true}', "alpha"),
    ('{"aplha": 1}', "aplha"),
    ('{"aplha": null}', "aplha"),
    ('{"\\ud800": 1}', ""),
    ('{"max_risk": 5}', "max_risk"),
    ('{"max_risk": 0.0001}', "at best"),
    ('{"max_risk": 0.1, "coverage": 0.5}', "one rule"),
    ('{"traffic": {"corrupted": 0.95}}', "more than 1"),
    ('{"weights": {"ghost": 1}}', "ghost"),
    ('{"negate": ["ghost"]}', "ghost"),
    ('{"negate": "semantic"}', "negate"),
    ('{"score": "best"}', "fused"),
    ("[1]", "object"),
    ("alpha=1", "JSON"),
    ("[" * 100_000, "nested"),
]


def test_a_bad_policy_names_its_cause_and_changes_nothing(client):
    before = client.get("/v1/tenants").json()
    for body, word in BAD_POLICIES:
        assert_refused(client.patch(DEFAULT, content=body), 422, word)
        assert_refused(client.put("/v1/tenants/new", content=body), 422, word)
    for name in ("<script>", "a b", "x" * 65, "a%0A"):
        assert_refused(client.put(f"/v1/tenants/{name}"), 422, "name")
    assert_refused(client.delete(DEFAULT), 409, "always exists")
    assert_refused(client.patch("/v1/tenants/new", json={}), 404, "new")
    assert client.get("/v1/tenants").json() == before


numbers = st.floats(0, 1) | st.floats() | st.integers()
shares = st.dictionaries(st.sampled_from(["corrupted", "unknown", "semantic"]), numbers, max_size=2)
values = st.none() | st.booleans() | numbers | shares | st.text(max_size=4) | st.just(["semantic"])


@pytest.mark.one_replica
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.dictionaries(st.sampled_from(list(Policy.model_fields)), values, max_size=2))
def test_any_change_is_refused_whole_or_leaves_a_tenant_that_answers(client, changes):
    before = client.policy("fuzz")
    response = client.patch("/v1/tenants/fuzz", content=json.dumps(changes))
    if response.status_code == 200:
        assert client.predict(IMAGES[0], tenant="fuzz")["mix"] == response.json()["mix"]
    else:
        assert_refused(response, 422)
        assert client.get("/v1/tenants/fuzz").json() == before


def test_the_number_of_tenants_is_limited(model_folder, tmp_path):
    with serving(model_folder, tmp_path, max_tenants=1) as client:
        assert_refused(client.put("/v1/tenants/second"), 409, "--max-tenants")


@pytest.mark.one_replica
def test_a_write_that_the_database_refuses_changes_nothing(client):
    with sqlite3.connect(client.service.database.name) as other:
        other.execute("ALTER TABLE tenant_revisions RENAME TO moved")
    other.close()
    assert_refused(client.patch(DEFAULT, json={"alpha": 0}), 503, "database")
    assert client.predict(IMAGES[0])["alpha"] == 0.5
