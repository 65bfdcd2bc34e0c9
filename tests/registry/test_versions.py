"""Staging, promotion, rollback and deletion, on real servers."""

import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from tests.support.pictures import samples
from tests.support.running import ADMIN_KEY, assert_refused, bearer, eventually, run_cli, serving
from tests.support.traffic import Stream
from tests.support.versions import zipped
from trustlora.registry.loader import VersionLoader

IMAGES = samples(6)
PROMOTE, ROLL_BACK = "/v1/models/default/promote", "/v1/models/default/rollback"


def answers(reply):
    return [
        (result["label"], pytest.approx(result["score"], abs=0.01)) for result in reply["results"]
    ]


def alone(folder, state):
    with serving(folder, state) as client:
        return answers(client.predict(*IMAGES))


def live(client, name="default"):
    return client.get(f"/v1/models/{name}").json()["live"]


def test_under_load_on_two_replicas_each_answer_is_its_named_versions(
    model_folder, good_version, other_model, postgres, tmp_path
):
    folders = {
        ("default", 1): model_folder,
        ("default", 2): good_version,
        ("signs", 1): other_model,
    }
    expected = {key: alone(own, tmp_path / f"{key}") for key, own in folders.items()}
    assert expected["default", 1] != expected["default", 2]
    url, stop, seen = postgres.new_database(), threading.Event(), []
    with (
        serving(model_folder, tmp_path, database_url=url) as one,
        serving(model_folder, tmp_path, database_url=url) as two,
        ThreadPoolExecutor() as pool,
    ):

        def ask(client, tenant):
            while not stop.wait(0.02):
                reply = client.predict(*IMAGES, tenant=tenant)
                got = [(result["label"], result["score"]) for result in reply["results"]]
                assert got == expected[reply["model"], reply["version"]]
                seen.append((client, reply["model"], reply["version"]))

        def both_answer_with(*version):
            seen.clear()
            eventually(
                lambda: (
                    {(one, *version), (two, *version)} <= {*seen} or any(map(Future.done, asking))
                )
            )

        asking = [pool.submit(ask, client, "default") for client in (one, two)]
        try:
            assert one.push(other_model, "signs")["live"] == 1
            two.policy("crossing", model="signs", coverage=0.5)
            asking += [pool.submit(ask, client, "crossing") for client in (one, two)]
            both_answer_with("signs", 1)
            assert one.push(good_version)["live"] == 1
            assert two.promote(2)["previous"] == 1
            assert one.predict(*IMAGES)["version"] == 2, "a write waits for the other replicas"
            both_answer_with("default", 2)
            assert one.post(ROLL_BACK).json()["live"] == 1
            both_answer_with("default", 1)
        finally:
            stop.set()
        for asker in asking:
            asker.result()


def test_a_worse_version_is_refused_for_those_it_hurts_and_force_is_recorded(
    model_folder, bad_version, tmp_path
):
    with serving(model_folder, tmp_path, admin_key=ADMIN_KEY) as client:
        client.policy("pinned", version=1)
        client.policy("lax", coverage=0.9)
        before = client.get("/v1/tenants/default").json()
        client.push(bad_version)
        refused = client.post(PROMOTE, json={"version": 2})
        assert_refused(refused, 409, "default would not be certified", '"force": true')
        assert refused.json()["hurt"] == ["default"]
        impact = {row["tenant"]: row for row in refused.json()["impact"]}
        assert set(impact) == {"default", "lax"}
        assert impact["default"]["before"]["calibration"] == "certified"
        assert impact["default"]["after"]["expected_coverage"] == 0
        tried = client.post(PROMOTE, json={"version": 2}, params={"dry_run": True}).json()
        assert (tried["impact"], tried["hurt"]) == (refused.json()["impact"], ["default"])
        assert (live(client), client.get("/v1/tenants/default").json()) == (1, before)

        assert client.promote(2, force=True)["impact"] == tried["impact"]
        assert [client.predict(*IMAGES, tenant=t)["version"] for t in ("lax", "pinned")] == [2, 1]
        entry = client.get("/v1/tenants/default/history").json()["revisions"][-1]
        assert (entry["action"], entry["key"]) == ("promote", "admin")
        assert "from version 1 to 2, by force" in entry["cause"]
        event = client.get("/v1/models/default").json()["history"][-1]
        assert (event["forced"], event["hurt"], event["key"]) == (True, ["default"], "admin")
        assert client.post(ROLL_BACK).json()["live"] == 1
        assert client.get("/v1/tenants/default").json() == before
        assert_refused(client.post(ROLL_BACK), 409, "No other version")


def test_a_promotion_waits_for_a_tenants_table_and_a_rollback_brings_its_recalibration_back(
    model_with_images, good_version, tmp_path
):
    with serving(model_with_images, tmp_path) as client:
        client.policy("odd", alpha=0.25)
        client.policy("shop", audit_rate=1, max_risk=0.2)
        stream = Stream(client, "shop")
        stream.label(stream.send(300))
        client.post("/v1/tenants/shop/recalibrate").raise_for_status()
        before = client.get("/v1/tenants/shop").json()
        client.push(good_version)
        impact = client.promote(2)["impact"]
        assert {(row["after"]["calibration"], row["after"]["calibrating"]) for row in impact} == {
            ("certified", False)
        }
        assert client.predict(*IMAGES, tenant="shop")["calibrated_on"] == "model"
        client.post(ROLL_BACK).raise_for_status()
        assert client.get("/v1/tenants/shop").json() == before
        assert before["calibrated_on"] == "feedback"


def test_an_answer_takes_its_label_whatever_has_become_of_its_version(
    client, good_version, other_model
):
    client.policy(audit_rate=1)
    stream = Stream(client)
    first = stream.send(9)
    client.push(good_version)
    client.promote(2)
    second = stream.send(3)
    stream.label(first[:3])
    client.post(ROLL_BACK).raise_for_status()
    assert client.delete("/v1/models/default/versions/2").status_code == 204
    stream.label(second)
    client.push(other_model)
    client.promote(3, force=True)
    items = [{"id": own["id"], "label": own["label"]} for own in first[3:6]]
    items += [{"id": first[6]["id"], "label": "stop"}, {"id": first[7]["id"], "label": "pink"}]
    results = client.post("/v1/feedback", json={"items": items}).json()["results"]
    assert [own.get("correct") for own in results] == [True, True, True, False, None]
    assert results[-1]["error"]["code"] == "unknown_label"


def test_a_promotion_outlasts_a_restart_until_a_new_folder_comes(
    model_folder, good_version, bad_version, tmp_path
):
    with serving(model_folder, tmp_path) as client:
        client.push(good_version)
        client.promote(2)
        expected = answers(client.predict(*IMAGES))
    for folder in (shutil.copytree(model_folder, tmp_path / "moved"), good_version):
        with serving(folder, tmp_path) as client:
            assert answers(reply := client.predict(*IMAGES)) == expected
            assert reply["version"] == 2
    with serving(bad_version, tmp_path) as client:
        assert client.predict(*IMAGES)["version"] == 3
        assert client.post(ROLL_BACK).json()["live"] == 2


def test_adapters_carry_over_to_another_head_and_not_to_another_task_delta(
    client, bad_version, good_version, uploads
):
    client.upload("night", uploads[0])
    client.policy("dark", weights={"night": 1}, coverage=0.5)
    client.push(bad_version)
    client.push(good_version)
    for version, has_it in ((2, True), (3, False)):
        listed = client.get("/v1/adapters", params={"version": version}).json()["adapters"]
        assert ("night" in [adapter["name"] for adapter in listed]) == has_it
    refused = client.post(PROMOTE, json={"version": 3})
    assert_refused(refused, 409, "dark", "night")


def test_what_is_in_use_is_not_deleted_and_no_number_comes_twice(client, other_model, good_version):
    client.push(other_model, "signs")
    client.push(good_version)
    client.policy("crossing", model="signs", coverage=0.5)
    client.policy("shop", shadow=2)
    for path, status, words in (
        ("default", 409, "always exists"),
        ("signs", 409, "crossing"),
        ("default/versions/1", 409, "is live"),
        ("default/versions/2", 409, "shop"),
        ("default/versions/9", 404, "It has: 2, 1"),
        ("nothing", 404, "no model named"),
    ):
        assert_refused(client.delete(f"/v1/models/{path}"), status, words)
    for policy, words in (({"model": "nothing"}, "no model"), ({"version": 7}, "no version 7")):
        assert_refused(client.patch("/v1/tenants/shop", json=policy), 422, words)
    assert client.policy("crossing", coverage=0.6)["model"] == "signs", "a released PUT keeps it"
    client.delete("/v1/tenants/crossing")
    assert client.delete("/v1/models/signs?dry_run=true").json()["dry_run"]
    assert client.delete("/v1/models/signs").status_code == 204
    assert [own["name"] for own in client.get("/v1/models").json()["models"]] == ["default"]
    assert client.push(other_model, "signs")["version"] == 2


def test_only_the_admin_changes_models(model_folder, other_model, good_version, tmp_path):
    with serving(model_folder, tmp_path, admin_key=ADMIN_KEY) as client:
        client.push(other_model, "signs")
        client.push(good_version)
        key = bearer(client.issue("default")["key"])
        for method, path, content in (
            ("PUT", "models/default", {"content": zipped(good_version)}),
            ("POST", "models/default/promote", {"json": {"version": 2}}),
            ("POST", "models/default/rollback", {}),
            ("DELETE", "models/signs", {}),
            ("GET", "model?model=signs", {}),
            ("PATCH", "tenants/default", {"json": {"model": "signs"}}),
            ("POST", "tenants/default/preview", {"json": {"model": "signs"}}),
        ):
            assert_refused(client.request(method, f"/v1/{path}", headers=key, **content), 403)
        pinned = client.patch("/v1/tenants/default", json={"version": 2}, headers=key)
        assert pinned.json()["serving_version"] == 2


def test_an_idle_version_frees_its_backbone_and_its_reload_stalls_no_other_model(
    model_folder, other_model, good_version, tmp_path, monkeypatch
):
    def loaded():
        series = client.series()
        return series["trustlora_loaded_versions",], series["trustlora_loaded_backbones",]

    load, begun, go_on = VersionLoader.load, threading.Event(), threading.Event()

    def held_load(*arguments):
        begun.set()
        go_on.wait(120)
        return load(*arguments)

    with (
        serving(model_folder, tmp_path, max_loaded_versions=1) as client,
        ThreadPoolExecutor() as pool,
    ):
        client.push(other_model, "signs")
        client.policy("crossing", model="signs", coverage=0.5)
        expected = answers(client.predict(*IMAGES, tenant="crossing"))
        eventually(lambda: loaded() == (1, 1))
        monkeypatch.setattr(VersionLoader, "load", held_load)
        waiting = pool.submit(client.predict, *IMAGES, tenant="crossing")
        assert begun.wait(120)
        client.predict(*IMAGES)
        client.policy("shop")
        client.push(good_version)
        assert not waiting.done()
        go_on.set()
        assert answers(waiting.result()) == expected


def test_a_backup_brings_back_every_version(
    model_folder, good_version, other_model, postgres, tmp_path
):
    def everything(client):
        models = client.get("/v1/models").json()["models"]
        contents = [(own["live"], [v["content"] for v in own["versions"]]) for own in models]
        replies = [client.predict(*IMAGES, version=version) for version in (1, 2)]
        return contents, [*map(answers, (*replies, client.predict(*IMAGES, tenant="crossing")))]

    with serving(model_folder, tmp_path / "old") as client:
        client.push(good_version)
        client.promote(2)
        client.push(other_model, "signs")
        client.policy("crossing", model="signs", coverage=0.5)
        before = everything(client)
    url = postgres.new_database()
    assert run_cli("backup", tmp_path / "file", "--state-dir", tmp_path / "old").code == 0
    assert run_cli("restore", tmp_path / "file", "--database-url", url).code == 0
    with serving(model_folder, tmp_path, database_url=url) as client:
        assert everything(client) == before
        assert client.post(ROLL_BACK).json()["live"] == 1


def test_a_damaged_version_fails_its_own_tenants_alone_and_an_upload_mends_it(
    model_folder, other_model, tmp_path
):
    with serving(model_folder, tmp_path) as client:
        client.push(other_model, "signs")
        client.policy("crossing", model="signs", coverage=0.5)
        (digest,) = client.service.registry.catalog.version("signs").files["head.safetensors"]
        with client.service.database.transaction() as connection:
            connection.exec_driver_sql(
                f"UPDATE model_chunks SET content = x'00' WHERE digest = '{digest}'"
            )
    checked = run_cli("check", model_folder, "--state-dir", tmp_path)
    assert (checked.code, "head.safetensors" in checked.out + checked.err) == (1, True)
    with serving(model_folder, tmp_path) as client:
        client.predict(*IMAGES)
        refused = client.post("/v1/predict", content=IMAGES[0], headers={"X-Tenant": "crossing"})
        assert_refused(refused, 503, "version 1 of the model signs", "damaged")
        assert client.push(other_model, "signs")["same_as"] == 1
        client.promote(2, "signs")
        assert client.predict(*IMAGES, tenant="crossing")["version"] == 2
