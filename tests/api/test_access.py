"""Who may call what. The expectations are written out here, apart from the service's own table."""

import re

import httpx
import pytest

from tests.support.pictures import samples
from tests.support.running import ADMIN_KEY, assert_refused, bearer, serving

OPEN = {"GET /healthz", "GET /readyz", "GET /v2/health/live", "GET /v2/health/ready"}
PREDICTING = re.compile(r"POST /v1/predict|GET /v1/(model|whoami)|\w+ /v2.*")
ADMINS = re.compile(
    r"GET /metrics|DELETE /v1/tenants/{name}|.*/keys.*|PUT .*/limits|(?!GET)\w+ /v1/adapters.*"
    r"|\w+ /v1/(models|jobs).*"
)


@pytest.fixture
def keyed(model_folder, tmp_path):
    with serving(model_folder, tmp_path, admin_key=ADMIN_KEY, metrics_key="scrape") as client:
        client.policy("shop", alpha=0.25)
        client.policy("rival")
        yield client


def walk(client, headers):
    """Every route in the OpenAPI document, on the tenant `shop`."""
    on_shop = {"X-Tenant": "shop"}
    for path, methods in client.get("/openapi.json").json()["paths"].items():
        name = "semantic" if "/adapters" in path else "shop"
        url = path.format(name=name, adapter="semantic", version=1, id="none")
        for method in map(str.upper, methods):
            sent = httpx.Request(method, client.base_url.join(url), headers=on_shop | headers)
            yield f"{method} {path}", client.send(sent)


def test_without_a_key_a_foreign_host_or_origin_is_refused(client):
    assert_refused(client.get("/v1/model", headers={"Host": "shop.example"}), 403, "Host")
    assert_refused(client.get("/v1/model", headers={"Host": "[bad"}), 403, "Host")
    for origin in ("https://shop.example", "null"):
        assert_refused(client.put("/v1/tenants/a", headers={"Origin": origin}), 403, "Origin")
    for host in ("localhost:9000", "[::1]:9000"):
        own = {"Host": host, "Origin": f"http://{host}"}
        assert client.get("/v1/model", headers=own).status_code == 200


def test_a_missing_wrong_or_revoked_key_reaches_only_the_probes(keyed):
    revoked = keyed.issue("shop")
    keyed.delete(f"/v1/tenants/shop/keys/{revoked['id']}").raise_for_status()
    for headers in ({}, bearer("wrong"), {"Authorization": b"\xff"}, bearer(revoked["key"])):
        for route, response in walk(keyed, headers):
            if route in OPEN:
                assert response.status_code == 200
            else:
                assert_refused(response, 401, "Bearer")
                assert response.headers["WWW-Authenticate"] == "Bearer"
    paths = keyed.get("/openapi.json").json()["paths"]
    unsecured = (f"{m.upper()} {p}" for p in paths for m in paths[p] if not paths[p][m]["security"])
    assert set(unsecured) == OPEN


@pytest.mark.parametrize(
    ("scope", "may_call"),
    [
        ("predict", PREDICTING.fullmatch),
        ("tenant", lambda route: not ADMINS.fullmatch(route)),
        ("metrics", "GET /metrics".__eq__),
    ],
    ids=["predict", "tenant", "metrics"],
)
def test_a_key_reaches_what_its_scope_allows_and_no_more(keyed, scope, may_call):
    key = "scrape" if scope == "metrics" else keyed.issue("shop", scope)["key"]
    for route, response in walk(keyed, bearer(key)):
        if route in OPEN or may_call(route):
            assert response.status_code not in (401, 403, 500), route
        else:
            assert_refused(response, 403, "key")


@pytest.mark.parametrize("scope", ["tenant", "predict"])
def test_another_tenants_key_reaches_nothing_of_this_one(keyed, scope):
    rival, before = bearer(keyed.issue("rival", scope)["key"]), keyed.get("/v1/tenants/shop").json()
    for route, response in walk(keyed, rival):
        if route not in OPEN:
            assert_refused(response, 403, "key")
    for route, response in walk(keyed, rival | {"X-Tenant": "rival"}):
        assert "shop" not in response.text, route
        if re.search("/(tenants|models)/{name}", route):
            assert_refused(response, 403, "key")
    assert keyed.get("/v1/tenants/shop").json() == before
    existing, missing = (keyed.get(f"/v1/tenants/{n}", headers=rival) for n in ("shop", "nobody"))
    assert existing.text == missing.text


def test_a_tenant_sees_only_itself_and_labels_only_its_own_answers(keyed, uploads):
    keyed.upload("night", uploads[0])
    keyed.policy("shop", weights={"night": 1})
    foreign = keyed.predict(*samples(1), tenant="shop")["results"][0]["id"]
    keyed.headers.update(bearer(keyed.issue("rival")["key"]))
    reply = keyed.post("/v1/predict", content=samples(1)[0]).json()
    assert reply["tenant"] == "rival"
    assert [tenant["name"] for tenant in keyed.get("/v1/tenants").json()["tenants"]] == ["rival"]
    overview = keyed.get("/v1/stats").json()
    assert ([own["tenant"]["name"] for own in overview["tenants"]], overview["total"]) == (
        ["rival"],
        1,
    )
    assert "shop" not in keyed.get("/v1/adapters").text + keyed.get("/v1/adapters/night").text
    items = [{"id": own, "label": None} for own in (foreign, reply["results"][0]["id"])]
    given = keyed.post("/v1/feedback", json={"items": items})
    assert given.json()["results"][0]["error"]["code"] == "foreign_id"
    assert (given.json()["recorded"], "shop" in given.text) == (1, False)


def test_no_field_takes_a_url_or_a_path(client):
    def names(node):
        if isinstance(node, dict):
            yield from node.get("properties", ())
            yield from [node["name"]] if "in" in node else []
        for child in node.values() if isinstance(node, dict) else node:
            yield from names(child) if isinstance(child, dict | list) else ()

    found = set(names(client.get("/openapi.json").json()))
    assert {"alpha", "x-tenant"} <= found
    assert not [name for name in found if re.search(r"(\b|_)(url|uri|path|dir)s?(\b|_)", name)]
    for text in (__file__, f"{client.base_url}/healthz"):
        assert_refused(client.post("/v1/predict", json={"images": [text]}), 422)
