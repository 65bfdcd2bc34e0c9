import shutil

import pytest

from tests.support.pictures import samples
from tests.support.running import fit_arguments, run_cli, serving, serving_process
from tests.support.traffic import Stream
from trustlora.model.manifest import read_manifest, write_manifest

IMAGES = samples(4)


def test_tenants_and_adapters_survive_a_kill(model_folder, uploads, tmp_path):
    def state(client):
        paths = ("/v1/tenants", "/v1/tenants/shop/history", "/v1/adapters")
        return [client.get(path).json() for path in paths], client.scores(*IMAGES, tenant="shop")

    with serving_process(tmp_path, "--model", model_folder) as (process, client, _):
        client.upload("night", uploads[0])
        client.upload("semantic", uploads[1])
        client.upload("semantic", uploads[2])
        client.post("/v1/adapters/semantic/rollback")
        client.policy("shop", alpha=0.3, weights={"night": 0.4}, negate=["night"], coverage=0.7)
        client.policy("gone")
        client.delete("/v1/tenants/gone")
        before = state(client)
        process.kill()
    with serving(model_folder, tmp_path) as client:
        after = state(client)
        assert after[0] == before[0]
        assert after[1] == pytest.approx(before[1], abs=1e-4)
        assert client.post("/v1/adapters/semantic/rollback").json()["version"] == 1


def test_on_another_model_a_promise_that_cannot_be_kept_rejects_everything(
    model_folder, small_dataset, transformer, uploads, tmp_path, caplog
):
    with serving(model_folder, tmp_path / "state") as client:
        client.upload("night", uploads[0])
        client.policy("needs-night", weights={"night": 1}, threshold=0)
        client.policy("strict", max_risk=0.05)
        before = client.get("/v1/tenants").json()["tenants"][1:]

    run_cli(*fit_arguments(small_dataset, transformer, tmp_path / "retrained"))
    with serving(tmp_path / "retrained", tmp_path / "state") as client:
        for tenant in ("needs-night", "strict"):
            reply = client.predict(*IMAGES, tenant=tenant)
            assert reply["calibration"] == "none"
            outcomes = {(r["decision"], r["reason"], r["threshold"]) for r in reply["results"]}
            assert outcomes == {("reject", "uncalibrated", None)}
            assert client.series()["trustlora_uncalibrated", tenant] == 1
        warning = "Every answer is rejected for needs-night, strict. For needs-night: There is no"
        assert warning in caplog.text
        assert client.predict(*IMAGES)["calibration"] == "estimated"
        assert "The upload night was for another model" in caplog.text

    with serving(model_folder, tmp_path / "state") as client:
        assert client.get("/v1/tenants").json()["tenants"][1:] == before


def test_a_recalibration_outlasts_the_arrival_of_a_table_for_its_mix(model_folder, tmp_path):
    fewer = shutil.copytree(model_folder, tmp_path / "fewer")
    manifest = read_manifest(fewer)
    kept = [path for path in manifest.tables if "0.75" not in path]
    write_manifest(fewer, manifest.model_copy(update={"tables": kept}))
    with serving(fewer, tmp_path / "state") as client:
        client.policy(alpha=0.75, coverage=0.8, audit_rate=1)
        stream = Stream(client)
        stream.label(stream.send(150))
        client.post("/v1/tenants/default/recalibrate").raise_for_status()
        before = client.predict(IMAGES[0])["results"][0]
    with serving(model_folder, tmp_path / "state") as client:
        assert client.settled()["calibrated_on"] == "feedback"
        after = client.predict(IMAGES[0])["results"][0]
    assert after["threshold"] == before["threshold"]
    assert after["score"] == pytest.approx(before["score"], abs=1e-3)
