import re

from tests.support.running import assert_refused, serving


def test_without_a_key_a_foreign_host_or_origin_is_refused(client):
    assert_refused(client.get("/v1/model", headers={"Host": "shop.example"}), 403, "Host")
    assert_refused(client.get("/v1/model", headers={"Host": "[bad"}), 403, "Host")
    for origin in ("https://shop.example", "null"):
        assert_refused(client.put("/v1/tenants/a", headers={"Origin": origin}), 403, "Origin")
    for host in ("localhost:9000", "[::1]:9000"):
        own = {"Host": host, "Origin": f"http://{host}"}
        assert client.get("/v1/model", headers=own).status_code == 200


def test_with_a_key_every_route_but_health_and_docs_needs_it(model_folder, tmp_path):
    with serving(model_folder, tmp_path, admin_key="s3cret") as client:
        paths = client.get("/openapi.json").json()["paths"]
        for path in ("/healthz", "/readyz"):
            assert paths.pop(path)
            assert client.get(path).status_code == 200
        for path, methods in paths.items():
            for method in methods:
                for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"\xff"}):
                    url = re.sub(r"{\w+}", "default", path)
                    assert_refused(client.request(method, url, headers=headers), 401, "Bearer")
        client.headers["Authorization"] = "Bearer s3cret"
        client.policy("shop")
        assert client.get("/v1/tenants/shop/history").json()["revisions"][0]["key"] == "admin"
