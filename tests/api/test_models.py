"""What knows the model: replies, `/v1/model`, `/v2`, metrics, the client and the commands."""

import asyncio
import base64

import pytest

from tests.support.pictures import samples
from tests.support.running import assert_refused, run_cli
from trustlora.client import AsyncClient, Client, ServiceError

IMAGES = samples(3)


@pytest.mark.on_ray
def test_every_route_names_the_model_and_version_that_serve(client, good_version, other_model):
    client.push(other_model, "signs")
    client.push(good_version)
    client.policy("crossing", model="signs", coverage=0.5)
    client.promote(2)
    for tenant, model, version, label in (
        ("default", "default", 2, "red"),
        ("crossing", "signs", 1, "go"),
    ):
        for _ in range(4):  # So that each replica answers.
            reply = client.predict(*IMAGES, tenant=tenant)
            assert (reply["model"], reply["version"]) == (model, version)
        assert label in client.get("/v1/model", headers={"X-Tenant": tenant}).json()["labels"]

    data = [base64.b64encode(image).decode() for image in IMAGES]
    body = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [3], "data": data}]}
    assert client.get("/v2/models/default").json()["versions"] == ["1", "2"]
    for path, version in (("", "2"), ("/versions/1", "1")):
        reply = client.post(f"/v2/models/default{path}/infer", json=body)
        assert reply.json()["model_version"] == version
    assert_refused(client.post("/v2/models/default/versions/3/infer", json=body), 404, "version")
    series = client.series()
    assert (
        series["trustlora_live_version", "default"],
        series["trustlora_live_version", "signs"],
    ) == (2, 1)


@pytest.mark.one_path
def test_the_commands_and_both_clients_push_promote_and_roll_back(
    client, good_version, bad_version
):
    url = ("--url", client.base_url)
    assert "Version 2 of default is staged" in run_cli("push", bad_version, *url).out
    refused = run_cli("promote", "default", 2, *url)
    assert (refused.code, "pass --force" in refused.err) == (1, True)
    assert "default: certified, accepts" in refused.out
    assert run_cli("promote", "default", 2, "--dry-run", *url).code == 1
    assert "Version 2 of default is live" in run_cli("promote", "default", 2, "--force", *url).out
    tried = run_cli("rollback", "default", "--dry-run", *url).out
    assert "Version 1 of default would be live, in the place of 2" in tried
    assert "Version 1 of default is live" in run_cli("rollback", "default", *url).out
    assert "not a model folder" in run_cli("push", good_version.parent, *url).err

    with Client(str(client.base_url)) as python:
        with pytest.raises(ServiceError) as caught:
            python.promote("default", 2)
        assert caught.value.hurt == ("default",)
        assert python.compare("default", 2)["verdict"] == "too_little"

    async def go_live():
        async with AsyncClient(str(client.base_url)) as python:
            await python.promote("default", (await python.push(good_version)).version)
            return (await python.predict(*IMAGES)).version, (await python.models())[0].live

    assert asyncio.run(go_live()) == (3, 3)
