"""From reviewed pictures to a certified version, on real servers."""

import asyncio
import re
import shutil
import threading

import numpy as np
import pytest
from sqlalchemy import select

from tests.support import pictures
from tests.support.review import NEW, Shop, ended, run_job, start_job
from tests.support.running import assert_refused, eventually, run_cli, serving, serving_process
from tests.support.traffic import accepted_error
from trustlora.client import AsyncClient
from trustlora.images.plain_jpeg import file_fingerprint
from trustlora.jobs import runner
from trustlora.jobs.certify import Certifier
from trustlora.model.manifest import read_manifest, write_manifest
from trustlora.store.tables import shadow_answers


def reviewed_shop(client, count=600, **policy):
    shop = Shop(client, **{"max_risk": 0.2} | policy)
    shop.send(count)
    shop.label_queue()
    return shop


def certifying_images(client):
    with client.service.database.reading() as connection:
        return set(connection.scalars(select(shadow_answers.c.image)))


def trained_on(client, version):
    return set(client.service.registry.runtime("default", version).fingerprints.trained.tolist())


def test_a_new_class_is_learned_certified_compared_and_promoted(
    model_with_images, uploads, tmp_path
):
    with serving(model_with_images, tmp_path) as client:
        client.upload("night", uploads[0])
        dark = Shop(client, "dark", seed=12, weights={"night": 0.3}, max_risk=0.2)
        client.settled("dark")
        dark.send(500)
        dark.label_queue()
        shop = reviewed_shop(client)
        assert shop.get("/summary")["advice"]["action"] == "improve"
        job = run_job(client, quick=True)
        assert (job["version"], job["progress"], NEW in job["notes"][0]) == (2, 1, True)
        assert [(own["tenant"], own["certified"]) for own in job["certificates"]] == [
            ("dark", True),
            ("default", True),
        ]
        assert shop.get("/summary")["advice"] | {"text": ""} == {
            "action": "promote",
            "text": "",
            "version": 2,
        }
        assert not certifying_images(client) & trained_on(client, 2)
        compared = client.get("/v1/models/default/compare?version=2").json()
        assert compared["labelled"] == job["certificates"][1]["pictures"]
        assert compared["staged"]["errors"]["share"] < compared["live"]["errors"]["share"] - 0.1
        before = shop.send(300)
        assert shop.reply["version"] == 1

        assert client.promote(2)["hurt"] == []
        after = shop.send(600)
        assert [shop.reply[k] for k in ("calibration", "calibrated_on")] == [
            "certified",
            "feedback",
        ]
        assert dark.claim() == ("certified", None)
        assert accepted_error(after) < 0.2
        assert after[0]["threshold"] > -100, "it can still reject what is like nothing it has seen"
        assert np.mean([own["label"] == NEW for own in after if own["truth"] == NEW]) > 0.9
        old = [
            [r["label"] == r["truth"] for r in own if r["truth"] in pictures.COLOURS]
            for own in (before, after)
        ]
        assert np.mean(old[1]) > np.mean(old[0]) - 0.06
        versions = shop.get("/summary")["versions"]
        assert [own["accepted"] + own["rejected"] for own in versions] == [900, 600]

        learned = [file for file in shop.files if file_fingerprint(file) in trained_on(client, 2)]
        client.patch(shop.path, json={"audit_rate": 1})
        shop.label_queue()
        assert not any(own["audit"] for own in client.predict(*learned[:30])["results"])
        again = run_job(client, quick=True, tenants=["default"])["certificates"][1]
        assert again["failure_chance"] < job["certificates"][1]["failure_chance"] < 0.05
        assert not certifying_images(client) & trained_on(client, 3)

        client.delete("/v1/models/default/versions/3").raise_for_status()
        client.patch(shop.path, json={"alpha": 0.25}).raise_for_status()
        assert client.settled()["calibrated_on"] == "model"
        assert shop.get("/summary")["advice"]["action"] == "certify"
        run_job(client, "certify", version=2, tenants=["default"])
        others = [own for own in shop.send(100) if own["truth"] == NEW]
        assert (shop.reply["calibration"], shop.reply["calibrated_on"]) == ("certified", "feedback")
        assert np.mean([own["label"] == NEW and not own["reason"] for own in others]) > 0.8


def test_skipped_erased_and_corrected_pictures_never_flatter_a_certificate(client, good_version):
    def test():
        (own,) = run_job(client, "certify", version=2)["certificates"]
        return own

    shop = Shop(client, new=0, audit_rate=1, max_risk=0.2)
    shop.send(60)
    client.push(good_version)
    assert_refused(client.post("/v1/models/default/certify", json={"version": 2}), 409, "No kept")
    shop.label_queue()
    assert "at least 100" in test()["summary"]
    results = shop.send(340)
    shop.label_queue()
    shop.send(100)  # A backlog, which costs nothing.
    first = test()
    assert (first["certified"], first["missing"], first["failure_chance"]) == (
        True,
        0,
        pytest.approx(0.035),
    )
    assert test() == first, "the same question is no new test"

    def would_be():
        tried = client.post("/v1/models/default/promote?dry_run=true", json={"version": 2})
        return tried.json()["impact"][0]["after"]["expected_coverage"]

    assert would_be() == first["expected_coverage"]
    shop.give({own["id"]: None for own in results[::2]})
    assert would_be() == 0
    shop.give({own["id"]: own["truth"] for own in results[::2]})
    for own in results[:300:6]:
        client.delete(f"/v1/review/{own['id']}").raise_for_status()
    chosen = {"ids": [own["id"] for own in results[1:300:6]]}
    for verb in ("reopen", "skip"):
        client.post(f"{shop.path}/review/{verb}", json=chosen).raise_for_status()
    worse = test()
    assert (worse["certified"], worse["missing"] > 50) == (False, True)
    assert "skipped or erased" in worse["summary"]


def test_no_picture_trains_and_certifies_through_export_fit_and_push(client, transformer, tmp_path):
    shop, url = reviewed_shop(client, 500), ("--url", client.base_url)
    saved = run_cli("export", "--out", tmp_path / "out", *url).out
    assert "kept to certify" in saved
    unknown = tmp_path / "out/unknown-train"  # Roles are random, and now and then give it none.
    assert (f"--outliers {unknown}" in saved) == unknown.exists()
    assert "not an empty folder" in run_cli("export", "--out", tmp_path / "out", *url).err
    shutil.copytree(tmp_path / "out/train", tmp_path / "all")
    shutil.copytree(tmp_path / "out/test", tmp_path / "all", dirs_exist_ok=True)
    options = "--backbone", transformer, "--image-size", 28, "--no-adapters", "--epochs", 1
    outputs = []
    for number, data in ((2, "out"), (3, "all")):
        assert run_cli("fit", tmp_path / data, "--out", tmp_path / f"{number}", *options).code == 0
        assert run_cli("push", tmp_path / f"{number}", *url).code == 0
        outputs.append(run_cli("certify", "default", number, *url).out)
    tests = {file_fingerprint(path.read_bytes()) for path in tmp_path.glob("out/*test*/**/*.png")}
    assert len(certifying_images(client)) > 100
    assert certifying_images(client) <= tests
    assert not tests & trained_on(client, 2)
    assert tests & trained_on(client, 3)
    assert "default: Certified on" in outputs[0]
    assert "takes at least 100" in outputs[1]
    tried = run_cli("promote", "default", 2, "--dry-run", *url).out
    # The audit is a random sample, so now and then only the drift alarm is up.
    assert re.search(r"default: estimated \((broken|drift)\), accepts .* -> certified", tried)
    client.promote(2)
    assert shop.claim() == ("certified", None)


def test_a_full_improve_trains_the_network_and_the_async_client_follows_it(
    model_with_images, tmp_path
):
    async def loop(shop):
        async with AsyncClient(str(client.base_url)) as own:
            groups, queue = await own.review_groups(), [one async for one in own.review_queue()]
            assert await own.image(groups[0].ids[0]) in shop.files
            await own.feedback({one.id: shop.truths[one.id] for one in queue}, new_classes=True)
            assert len([label async for label in own.labels()]) == len(queue) > 100
            await own.export(tmp_path / "out.zip")
            return await own.job(await own.improve(), wait=True)

    with serving(model_with_images, tmp_path / "state") as client:
        shop = Shop(client, max_risk=0.1)
        shop.send(700, unknown=0.1)
        job = asyncio.run(loop(shop))
        assert (job.error, job.quick, job.certificates[0].certified) == (None, False, True)
        versions = client.service.registry.catalog.model("default").versions
        assert versions[1].trunk != versions[2].trunk
        client.promote(2)
        assert accepted_error(shop.send(200)) < 0.2


def test_a_model_with_no_images_improves_quickly_and_says_why_not_fully(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    write_manifest(folder, read_manifest(folder).model_copy(update={"training_sample": None}))
    with serving(folder, tmp_path / "state") as client:
        shop = reviewed_shop(client)
        assert "keeps no training images" in ended(client, start_job(client, quick=False))["error"]
        done = run_cli("improve", "--url", client.base_url)
        assert ("default: Certified" in done.out, "promote default 2" in done.out) == (True, True)
        client.promote(2)
        assert {own["label"] for own in shop.send(100) if not own["reason"]} == {
            NEW,
            *pictures.COLOURS,
        }


def test_a_vision_language_model_from_names_alone_learns_too(siglip, tmp_path):
    (names := tmp_path / "names.txt").write_text("\n".join(pictures.COLOURS))
    run_cli("fit", names, "--out", tmp_path / "m", "--backbone", siglip, "--method", "zero-shot")
    with serving(tmp_path / "m", tmp_path / "state") as client:
        shop = reviewed_shop(client, 150, allow_estimate=True)
        client.promote(run_job(client)["version"], force=True)
        assert np.mean([own["label"] == own["truth"] for own in shop.send(100)]) > 0.6


def test_a_job_is_cancelled_refused_or_fails_with_its_cause(client):
    shop = Shop(client, audit_rate=1)
    shop.send(3)
    shop.label_queue()
    for body, status, words in (
        ({"tenants": ["nobody"]}, 404, "nobody"),
        ({"quik": 1}, 422, "quik"),
    ):
        assert_refused(client.post("/v1/models/default/improve", json=body), status, words)
    assert "may train, and it takes 6" in ended(client, start_job(client))["error"]
    shop.send(200)
    shop.label_queue()
    path = start_job(client, quick=False)
    assert_refused(client.post("/v1/models/default/improve"), 409, "at work")
    eventually(lambda: client.get(path).json()["state"] == "running")
    assert client.delete(path).json()["error"] == "It was cancelled."
    eventually(lambda: client.service.jobs._active is None)
    assert len(client.get("/v1/models/default").json()["versions"]) == 1
    assert [own["state"] for own in client.get("/v1/jobs").json()["jobs"]] == ["failed"] * 2


def test_a_job_outlasts_a_killed_service(model_folder, tmp_path):
    with serving_process(tmp_path, "--model", model_folder) as (process, client, _):
        reviewed_shop(client, 100)
        path = start_job(client, quick=True)
        eventually(lambda: client.get(path).json()["step"] == "Loading the model")
        process.kill()
    with serving(model_folder, tmp_path) as client:
        assert [ended(client, path)[key] for key in ("state", "version")] == ["done", 2]


def test_one_replica_runs_a_job_and_another_takes_it_up_if_that_hangs(
    model_folder, postgres, tmp_path, monkeypatch
):
    certify, callers, go_on = Certifier.certify, [], threading.Event()

    def held(certifier, *arguments):
        callers.append(certifier)
        if len(callers) == 1:
            go_on.wait(120)
        return certify(certifier, *arguments)

    monkeypatch.setattr(Certifier, "certify", held)
    url = postgres.new_database()
    with (
        serving(model_folder, tmp_path, database_url=url) as one,
        serving(model_folder, tmp_path, database_url=url) as two,
    ):
        reviewed_shop(one, 400, audit_rate=0.8)
        path = start_job(one, quick=True)
        eventually(lambda: callers)
        assert [bool(own.service.jobs._active) for own in (one, two)].count(True) == 1
        monkeypatch.setattr(runner.JobRunner, "_beat", lambda *_: None)
        monkeypatch.setattr(runner, "_SILENT_SECONDS", 0)
        job = ended(two, path)
        go_on.set()
        assert (job["version"], job["certificates"][0]["certified"], len(set(callers))) == (
            2,
            True,
            2,
        )
        two.promote(2)
        assert one.get("/v1/tenants/default").json()["calibrated_on"] == "feedback"
