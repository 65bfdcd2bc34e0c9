"""A reply is certified only by a table, or by labels, from the path that answered."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support import pictures
from tests.support.running import assert_refused, eventually, fit_arguments, run_cli, serving
from tests.support.traffic import Stream
from trustlora.calibration import background
from trustlora.calibration.held_out_file import open_model_images
from trustlora.calibration.sets import CalibrationSet
from trustlora.decision.scorer import compute_score
from trustlora.engine import autotune, int8_choice
from trustlora.engine.serving_paths import ServingPaths
from trustlora.errors import Uncertifiable
from trustlora.feedback.label_store import Labels, LabelStore, Run
from trustlora.model.folder import load_model
from trustlora.retention import prune
from trustlora.settings import starter_folder
from trustlora.tenants.plan import Planner

IMAGES = pictures.samples(4)
DEFAULT = "/v1/tenants/default"


@pytest.fixture
def int8_is_quicker(monkeypatch):
    monkeypatch.setattr(int8_choice, "is_tiny_network", lambda _: False)
    monkeypatch.setattr(int8_choice, "best_seconds", lambda _: [1, 2])


@pytest.fixture
def held(monkeypatch):
    """Keeps twins from being made until it is cleared."""
    holds, make = [True], background.make_int8_table

    def when_let(*arguments):
        if holds:
            raise background._Abandoned
        return make(*arguments)

    monkeypatch.setattr(background, "make_int8_table", when_let)
    monkeypatch.setattr(background.Calibrator, "_step", _one_table_a_turn)
    return holds


def _one_table_a_turn(calibrator):
    calibrator._look()
    for plan in list(calibrator._waiting.values())[:1]:
        calibrator._make(plan)


def claim(client, **query):
    """A reply's standing, and whether its images really ran in int8."""
    before = client.series()["trustlora_int8_images_total",]
    calibration = client.predict(*IMAGES, **query)["calibration"]
    return calibration, client.series()["trustlora_int8_images_total",] - before == len(IMAGES)


def test_asked_for_it_is_an_estimate_until_its_table_holds_the_served_scores(
    model_with_images, tmp_path, held
):
    with serving(model_with_images, tmp_path, precision="int8") as client:
        assert claim(client) == ("estimated", True)
        assert client.get(DEFAULT).json()["calibrating"]
        assert client.get("/v1/model").json()["precision"] == "int8"
        held.clear()
        settled = client.settled()
        assert claim(client) == ("certified", True)

        tenant = client.service.tenants.get("default")
        table, usual = tenant.plan.decider.table, tenant.plan.float_table
        images = open_model_images(load_model(model_with_images, torch.device("cpu")))
        rows = np.flatnonzero(table.certifies)[::40]
        views = np.stack(list(images.views()))[rows]
        images.known.file.close()
        outputs = tenant.runtime.run_in_background(tenant.plan.mix, list(views), int8=True)
        served = compute_score("fused", table.scorer.batch(*outputs))
        np.testing.assert_allclose(table.scores["fused"][rows], served, atol=1e-4)
        assert np.abs(usual.scores["fused"][rows] - served).max() > 1e-3

        waited = client.put("/v1/tenants/shop?wait=certified", json={"alpha": 0.4}).json()
        assert (waited["calibration"], waited["int8"]) == ("certified", True)
        assert claim(client, alpha=0.41) == ("estimated", True)
    held.append(True)
    with serving(model_with_images, tmp_path, precision="int8") as client:
        assert client.get(DEFAULT).json() == settled


def test_auto_stays_certified_in_floating_point_until_then_and_keeps_its_labels(
    model_with_images, tmp_path, held, int8_is_quicker, monkeypatch
):
    with serving(model_with_images, tmp_path) as client:
        client.policy(audit_rate=1)
        assert claim(client) == ("certified", False)
        assert not client.get(DEFAULT).json()["calibrating"]
        assert client.get("/v1/model").json()["precision"] == "float32"
        # Nothing waits for a twin that would only make it quicker.
        assert client.put("/v1/tenants/shop?wait=certified", json={"alpha": 0.4}).is_success
        client.delete("/v1/tenants/shop")
        stream = Stream(client)
        stream.label(stream.send(200))

        held.clear()
        eventually(lambda: client.get(DEFAULT).json()["int8"])
        assert claim(client) == ("certified", True)
        assert client.get("/v1/model").json()["precision"] == "int8"
        assert stream.stats()["changes"][-1]["cause"] == "The table in int8 of its mix was made."
        assert stream.stats()["audit"]["labels"] == 200

        service = client.service
        at_once = service.settings.model_copy(update={"keep_unused_tables_days": 1e-9})
        for _ in range(2):
            prune(at_once, service.database, service.tenants, service.feedback)
        plan = service.tenants.get("default").plan
        assert plan.source.stored_mixes() == {plan.float_table.int8_key}

        # Plans outlast their version's unloading, so it must come back in int8 whatever the clock.
        monkeypatch.setattr(int8_choice, "best_seconds", lambda _: [2, 1])
        service.runtime.engine = None
        service.registry.pool._backbones.clear()
        assert claim(client) == ("certified", True)

        client.post(f"{DEFAULT}/recalibrate").raise_for_status()
        assert claim(client) == ("certified", False)


def test_labels_of_int8s_answers_certify_only_int8(model_folder, tmp_path, monkeypatch, caplog):
    with serving(model_folder, tmp_path, precision="int8") as client:
        assert not client.policy(audit_rate=1)["calibrating"]
        assert claim(client) == ("estimated", True)
        stream = Stream(client)
        stream.label(stream.send(200))
        client.post(f"{DEFAULT}/recalibrate").raise_for_status()
        assert claim(client) == ("certified", True)
        threshold = client.predict(IMAGES[0])["results"][0]["threshold"]
        stream.label(stream.send(120))

    words = "certified in int8, but an estimate in floating point"
    with serving(model_folder, tmp_path, precision="float32") as client:
        assert claim(client) == ("estimated", False)
        assert client.predict(IMAGES[0])["results"][0]["threshold"] == threshold
        assert (reply := client.get(DEFAULT).json())["caveat"] == words
        assert client.put(DEFAULT, json=reply).is_success
        assert f"for default. It is {words}. Recalibrate it" in caplog.text
        assert_refused(client.post(f"{DEFAULT}/recalibrate"), 422, "120 are of answers in int8")
    checked = run_cli("check", model_folder, "--state-dir", tmp_path).out
    assert words in checked
    assert "Add --device cpu" in checked

    monkeypatch.setattr(int8_choice, "is_tiny_network", lambda _: False)
    monkeypatch.setattr(int8_choice, "best_seconds", lambda _: [2, 1])
    with serving(model_folder, tmp_path) as client:
        assert claim(client) == ("certified", True)
        assert not client.policy("shop")["int8"]


def test_the_reduced_decoder_is_certified_only_by_its_own_labels(
    model_folder, tmp_path, monkeypatch
):
    def recalibrate(client, tenant):
        client.policy(tenant, audit_rate=1)
        stream = Stream(client, tenant)
        stream.label(stream.send(200))
        client.post(f"/v1/tenants/{tenant}/recalibrate").raise_for_status()

    with serving(model_folder, tmp_path) as client:
        assert client.get("/v1/model").json()["decoder"] == "exact"
        recalibrate(client, "exact")
    with serving(model_folder, tmp_path, decoder="reduced") as client:
        recalibrate(client, "reduced")
        claims = [claim(client, tenant=name)[0] for name in ("default", "exact", "reduced")]
        assert claims == ["estimated", "estimated", "certified"]
        refusal = client.put("/v1/tenants/shop?wait=certified", json={})
        assert_refused(refusal, 409, "an estimate with the reduced decoder")
    monkeypatch.setenv("TRUSTLORA_DECODER", "reduced")
    checked = run_cli("check", model_folder, "--state-dir", tmp_path).out
    assert checked.count("an estimate with the reduced decoder") == 2


def test_labels_that_disprove_a_threshold_do_so_on_every_path(model_folder, tmp_path):
    """They kept the budget that they were given under, so only their scores can speak."""
    with serving(model_folder, tmp_path) as client:
        client.policy(audit_rate=1, max_risk=0.3, allow_estimate=True)
        stream = Stream(client)
        stream.label(stream.send(300, unknown=0, confusing=0.2))
        assert stream.claim()[1] is None
    for path in ({"precision": "int8"}, {"decoder": "reduced"}):
        with (
            serving(model_folder, tmp_path, **path) as client,
            mock.patch.object(LabelStore, "confident", return_value=Run(Labels.of([]), 0)),
        ):
            assert client.policy(max_risk=0.05)["warning"] == "broken"
            assert Stream(client).stats()["audit"]["labels"] == 300


def worse_ranked(table, random):
    return table.predicted, {name: random.permutation(own) for name, own in table.scores.items()}


def more_often_wrong(table, random):
    """Among rejected answers, so that only its accuracy tells."""
    lowest = np.argsort(np.where(table.wrong, np.inf, table.scores["fused"]))[:30]
    predicted = table.predicted.copy()
    predicted[lowest] = (predicted[lowest] + 1) % 3
    return predicted, table.scores


@pytest.mark.parametrize("damage", [None, worse_ranked, more_often_wrong])
def test_auto_passes_over_a_twin_that_is_worse(model, damage):
    table = next(iter(model.tables.values()))
    columns = damage(table, np.random.default_rng(0)) if damage else (table.predicted, table.scores)
    source = CalibrationSet("model", {table.mix: replace(table, int8=table.as_int8(*columns))})
    planner = Planner(model, ServingPaths("where_as_good"))
    plan = planner.plan(planner.defaults, model.adapters, source)
    assert (plan.calibration, plan.is_int8) == ("certified", damage is None)
    assert plan.decider.table.is_int8 == plan.is_int8
    assert plan.scale != plan.alternative.scale


def test_a_refusal_names_int8_only_where_floating_point_could_keep_the_policy(model):
    table = next(iter(model.tables.values()))
    twin = table.as_int8((table.predicted + 1) % 3, table.scores)
    source = CalibrationSet("model", {table.mix: replace(table, int8=twin)})
    forced, auto = (Planner(model, ServingPaths(use)) for use in ("always", "where_as_good"))

    with pytest.raises(Uncertifiable, match=r"That is in int8\. --precision auto"):
        forced.check(forced.plan(auto.defaults, model.adapters, source))
    assert auto.plan(auto.defaults, model.adapters, source).calibration == "certified"

    hopeless = auto.defaults.model_copy(update={"max_risk": 1e-4})
    with pytest.raises(Uncertifiable) as refusal:
        forced.check(forced.plan(hopeless, model.adapters, source))
    assert "int8" not in str(refusal.value)


def test_a_folder_without_images_gets_its_twins_from_fit(
    small_dataset, transformer, tmp_path, monkeypatch
):
    monkeypatch.setattr(autotune, "_TINY_PARAMETERS", 0)
    options = "--no-images", "--epochs", 1, "--alpha-step", 1
    fitted = run_cli(*fit_arguments(small_dataset, transformer, tmp_path / "model", *options))
    assert fitted.code == 0, fitted.err
    model = load_model(tmp_path / "model", torch.device("cpu"))
    assert all(table.int8 for table in model.tables.values())

    # The task delta must have run beside the bare backbone, as it does in serving.
    table, paths = next(iter(model.tables.values())), sorted(small_dataset.glob("data/*/*"))
    given = "--model", tmp_path / "model", "--precision", "int8", "--format", "jsonl"
    lines = run_cli("predict", *paths, *given).out.splitlines()
    served = [json.loads(line)["score"] for line in lines]
    rows = table.certifies & (table.kinds == 0)
    assert np.abs(table.int8.scores["fused"][rows, None] - served).min(axis=1).max() < 1e-4


def test_each_of_the_starters_tables_has_a_twin_that_certifies_its_default():
    model = load_model(starter_folder(), torch.device("cpu"))
    assert all(table.int8 for table in model.tables.values())
    planner = Planner(model, ServingPaths("where_as_good"))
    plan = planner.plan(planner.defaults, model.adapters)
    assert (plan.calibration, plan.is_int8) == ("certified", True)
