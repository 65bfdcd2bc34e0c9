import hashlib

import pytest

from tests.support.pictures import samples
from tests.support.running import ADMIN_KEY, assert_refused, bearer, serving

pytestmark = pytest.mark.on_ray


def test_a_key_is_shown_once_names_its_changes_and_is_revoked_at_once(client):
    client.policy("shop")
    issued = client.issue("shop")
    key = bearer(issued.pop("key"))
    assert client.get("/v1/tenants/shop/keys").json() == {"keys": [issued]}
    who = {"role": "tenant", "tenant": "shop", "key_id": issued["id"]}
    assert client.get("/v1/whoami", headers=key).json() == who
    client.patch("/v1/tenants/shop", json={"alpha": 1}, headers=key).raise_for_status()
    assert client.get("/v1/tenants/shop/history").json()["revisions"][-1]["key"] == issued["id"]
    assert_refused(client.delete(f"/v1/tenants/default/keys/{issued['id']}"), 404, "no key")
    assert client.delete(f"/v1/tenants/shop/keys/{issued['id']}").status_code == 204
    for _ in range(6):  # Whichever replica answers.
        assert_refused(client.post("/v1/predict", content=samples(1)[0], headers=key), 401)


def test_a_deleted_tenants_keys_and_limit_do_not_pass_to_its_successor(client):
    client.policy("shop")
    key = bearer(client.issue("shop")["key"])
    client.put("/v1/tenants/shop/limits", json={"images_per_second": 3}).raise_for_status()
    client.delete("/v1/tenants/shop").raise_for_status()
    client.policy("shop")
    assert_refused(client.get("/v1/tenants/shop", headers=key), 401)
    assert client.get("/v1/tenants/shop/limits").json() == {"images_per_second": None}


def test_a_bad_request_for_a_key_is_refused(client):
    assert_refused(client.post("/v1/tenants/nobody/keys"), 404, "nobody")
    assert_refused(client.post("/v1/tenants/default/keys", json={"scope": "admin"}), 422, "scope")
    assert client.get("/v1/tenants/default/keys").json() == {"keys": []}


def test_keys_are_stored_as_hashes_and_outlast_a_restart(model_folder, tmp_path):
    with serving(model_folder, tmp_path, admin_key=ADMIN_KEY) as client:
        key = client.issue("default", "predict")["key"]
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert hashlib.sha256(key.encode()).hexdigest().encode() in stored
    assert key.encode() not in stored
    assert ADMIN_KEY.encode() not in stored
    with serving(model_folder, tmp_path, admin_key="another") as client:
        assert client.get("/v1/whoami", headers=bearer(key)).json()["role"] == "predict"
