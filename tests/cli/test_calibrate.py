import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support import pictures
from tests.support.running import eventually, fit_arguments, run_cli, serving
from tests.support.traffic import Stream

IMAGES = pictures.samples(4)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return pictures.write_dataset(tmp_path_factory.mktemp("new"), 120, 80, seed=5)


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


@pytest.fixture
def calibrate(folder, new):
    def run(*more, data=new / "data"):
        options = ("--data", data, "--unknown", new / "unknown", "--alpha-step", 1)
        return run_cli("calibrate", folder, *options, *more)

    return run


def threshold(client, tenant="default"):
    return client.predict(*IMAGES, tenant=tenant)["results"][0]["threshold"]


def test_a_model_gains_images_and_new_thresholds_and_can_go_back(calibrate, folder, tmp_path):
    with serving(folder, tmp_path) as client:
        before, digest = threshold(client), client.get("/v1/model").json()["digest"]
    assert "max_risk 0.1: certified" in calibrate().err
    with serving(folder, tmp_path) as client:
        assert threshold(client) != before
        assert client.get("/v1/model").json()["digest"] == digest
        client.policy("between", alpha=0.3)
        assert client.settled("between")["calibration"] == "certified"
    (folder / "model.previous.json").replace(folder / "model.json")
    with serving(folder, tmp_path) as client:
        assert threshold(client) == before


def test_losing_the_unknown_images_is_warned_of_and_a_dry_run_makes_no_trust(folder, new):
    options = "calibrate", folder, "--data", new / "data", "--alpha-step", 1
    tried, done = run_cli(*options, "--dry-run", "--no-images"), run_cli(*options)
    for finished in (tried, done):
        assert "Before: Default policy: alpha 0.5, max_risk 0.1: certified" in finished.err
        assert "drops the earlier unknown-class images" in finished.err
    assert ("TRUST at" in tried.err, "TRUST at" in done.err) == (False, True)


def test_a_dry_run_promises_no_certificate_to_a_tenant_with_an_alarm(calibrate, folder, tmp_path):
    with serving(folder, tmp_path) as client:
        client.policy(audit_rate=1)
        stream = Stream(client)
        assert stream.label(stream.send(100, unknown=0, confusing=0.6))["verdict"] == "broken"
    tried = calibrate("--dry-run", "--state-dir", tmp_path)
    assert "\ndefault: alpha 0.5, max_risk 0.1: not certified" in tried.err


def test_only_the_last_two_calibrations_are_kept(calibrate, folder):
    for seed in range(3):
        assert calibrate("--seed", seed).code == 0
    assert len(list(folder.glob("calibration-*"))) == 2
    assert not (folder / "tables").exists()
    (folder / "model.previous.json").replace(folder / "model.json")
    calibrate()
    assert len(list(folder.glob("calibration-*"))) == 2


def test_a_tenants_damaged_calibration_is_named_and_can_be_replaced(calibrate, folder, tmp_path):
    with serving(folder, tmp_path):
        calibrate("--tenant", "default", "--state-dir", tmp_path)
    with closing(sqlite3.connect(tmp_path / "trustlora.db")) as database, database:
        database.execute("UPDATE calibration_tables SET content = x'00'")
    assert "tenant default is damaged" in run_cli("check", folder, "--state-dir", tmp_path).err
    assert calibrate("--tenant", "default", "--state-dir", tmp_path).code == 0
    assert run_cli("check", folder, "--state-dir", tmp_path).code == 0


def test_images_that_it_trained_on_are_no_evidence(calibrate, folder, dataset):
    trained = json.loads((folder / "model.json").read_text())["training"]["training_images"]
    finished = calibrate("--no-images", data=dataset / "data")
    assert f"Skipped {trained} images that the model was trained on" in finished.err
    assert f"Calibrating on {1200 - trained} images" in finished.err


def test_a_tenant_gets_its_own_while_the_service_runs(calibrate, folder, uploads, tmp_path):
    manifest, own = (
        (folder / "model.json").read_bytes(),
        ("--tenant", "shop", "--state-dir", tmp_path),
    )
    with serving(folder, tmp_path) as client:
        client.upload("night", uploads[0])
        client.policy("shop", weights={"night": 0.5})
        default, borrowed = threshold(client), threshold(client, "shop")
        assert "shop: alpha 0.5, max_risk 0.1: certified" in calibrate(*own).err
        eventually(lambda: client.get("/v1/tenants/shop").json()["calibrated_on"] == "tenant")
        assert client.predict(*IMAGES, tenant="shop")["calibration"] == "certified"
        assert threshold(client) == default
        assert threshold(client, "shop") != borrowed
        client.policy("shop", alpha=0.3)
        settled = client.settled("shop")
        assert (settled["calibration"], settled["calibrated_on"]) == ("certified", "tenant")
    assert (folder / "model.json").read_bytes() == manifest

    with serving(folder, tmp_path) as client:
        assert client.get("/v1/tenants/shop").json() == settled
        dropped = client.delete("/v1/tenants/shop/calibration").json()
        assert (dropped["calibration"], dropped["calibrated_on"]) == ("estimated", "model")
        calibrate(*own)
        client.delete("/v1/tenants/shop")
        assert client.policy("shop")["calibrated_on"] == "model"
    with serving(folder, tmp_path) as client:
        assert client.get("/v1/tenants/shop").json()["calibrated_on"] == "model"


def test_check_says_what_a_retrained_model_would_do_and_changes_nothing(
    calibrate, folder, small_dataset, transformer, uploads, tmp_path
):
    state, data = ("--state-dir", tmp_path / "state"), tmp_path / "fewer"
    shutil.copytree(small_dataset, data)
    shutil.rmtree(data / "data/green")
    run_cli(*fit_arguments(data, transformer, tmp_path / "retrained", "--alpha-step", 1))
    with serving(folder, tmp_path / "state") as client:
        client.upload("night", uploads[0])
        client.policy("needs-night", weights={"night": 1}, threshold=0)
        client.policy("needs-green", accept_labels=["green"], threshold=0)
        client.policy("strict", max_risk=0.05)
        client.policy("easy", coverage=0.5)
        calibrate("--tenant", "easy", *state)
        same, other = (run_cli("check", m, *state) for m in (folder, tmp_path / "retrained"))
        assert len(client.get("/v1/tenants/default/history").json()["revisions"]) == 1
    assert (same.code, other.code) == (0, 1)
    assert "strict: alpha 0.5, max_risk 0.05: certified" in same.out
    lines = {line.split(":")[0].strip(): line for line in other.out.splitlines()}
    assert "no adapter named night" in lines["needs-night"]
    assert "accept_labels names 'green'" in lines["needs-green"]
    assert "every answer is rejected" in lines["strict"]
    assert "expected to accept" in lines["easy"]
    assert "The upload night was for another model" in other.out
    assert "easy's own calibration was for another model" in other.out

    with serving(tmp_path / "retrained", tmp_path / "state") as client:
        tenants = client.get("/v1/tenants").json()["tenants"]
        rejecting = {tenant["name"] for tenant in tenants if not tenant["expected_coverage"]}
        assert rejecting == {name for name in lines if "every answer is rejected" in lines[name]}


def test_a_mistake_is_named_and_changes_nothing(calibrate, folder, new, tmp_path):
    before = sorted(folder.rglob("*"))
    odd = shutil.copytree(new / "data", tmp_path / "odd")
    (odd / "red").rename(odd / "rde")
    with serving(folder, tmp_path / "state"):
        pass
    for finished, cause in [
        (calibrate(data=odd), "has the class rde"),
        (calibrate("--unknown-class", "red"), "own labels"),
        (calibrate("--tenant", "shop", "--state-dir", tmp_path / "none"), "no database"),
        (calibrate("--tenant", "shop", "--state-dir", tmp_path / "state"), "no tenant named"),
        (calibrate("--alpha-step", 0), "--alpha-step"),
        (run_cli("check", folder, "--state-dir", tmp_path / "none"), "no database"),
    ]:
        assert (finished.code, cause in finished.err) == (1, True), finished.err
    assert sorted(folder.rglob("*")) == before
