"""A new score takes one file and one line, which these tests add to a copy of the package."""

import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.special import logsumexp

import trustlora
from tests.support import pictures
from tests.support.running import assert_refused, run_cli, run_cli_process, serving, serving_process
from trustlora.calibration.sets import CalibrationSet
from trustlora.engine.reference import ReferenceRunner
from trustlora.lora.mix import Mix, coefficients
from trustlora.model.manifest import read_manifest
from trustlora.tenants.plan import Planner
from trustlora.tenants.policy import Policy

ENERGY = '''\
"""Negative free energy (arXiv 2010.03759): the log-sum-exp of the logits."""

from scipy.special import logsumexp

from trustlora.decision.arrays import Floats
from trustlora.decision.scores.base import Score, ScoreInputs


def energy(batch: ScoreInputs[Floats]) -> Floats:
    return logsumexp(batch.logits, axis=1)


SCORE = Score(energy)
'''
IMAGES = pictures.samples(4)
BY_ENERGY = {"score": "energy", "max_risk": 0.2}


@pytest.fixture(autouse=True)
def _with_energy(tmp_path, monkeypatch):
    """New processes have the score. This one stands for the package before it was added."""
    package = shutil.copytree(
        Path(trustlora.__file__).parent,
        tmp_path / "source/trustlora",
        ignore=shutil.ignore_patterns("starter"),
    )
    (package / "decision/scores/energy.py").write_text(ENERGY)
    registry = package / "decision/scores/__init__.py"
    registry.write_text(registry.read_text().replace('"knn"', '"knn", "energy"'))
    monkeypatch.setenv("PYTHONPATH", str(package.parent))


def serving_with_energy(folder, state_dir):
    return serving_process(
        state_dir, "--model", folder, "--backend", "torch", "--precision", "float32"
    )


def images(folder):
    return "--data", folder / "data", "--unknown", folder / "unknown"


def test_a_model_whose_tables_lack_it_names_the_cure(model_folder, tmp_path):
    with serving_with_energy(model_folder, tmp_path) as (_, client, _):
        assert client.get("/v1/model").json()["scores"] == ["fused", "msp"]
        refusal = client.put("/v1/tenants/shop", json=BY_ENERGY)
        assert_refused(refusal, 422, "no energy score", "`trustlora calibrate` adds it")


def test_a_stored_policy_whose_tables_lack_its_score_rejects_everything(model):
    older = {m: replace(t, scores={"fused": t.scores["fused"]}) for m, t in model.tables.items()}
    policy = Policy(max_risk=0.2, score="msp")
    plan = Planner(model).plan(policy, model.adapters, CalibrationSet("tenant", older))
    assert "own calibration has no msp score" in plan.policy_error
    outputs = model.network(np.zeros((1, 28, 28, 3), np.uint8))
    decisions = plan.decider.decide(*(output.numpy() for output in outputs))
    assert list(decisions.reasons) == ["uncalibrated"]


def test_after_calibrate_it_is_served_certified_and_evaluated(model, model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    new = pictures.write_dataset(tmp_path / "new", 120, 80, seed=5)
    calibrate = ("calibrate", folder, *images(new), "--alpha-step", 1)
    # The database gets tables without the score: one made in the background, and a tenant's own.
    assert run_cli(*calibrate).code == 0
    with serving(folder, tmp_path) as client:
        client.policy("between", alpha=0.3)
        client.settled("between")
        client.policy("own", alpha=0.5)
    assert run_cli(*calibrate, "--tenant", "own", "--state-dir", tmp_path).code == 0

    before = read_manifest(folder).held_out.digest
    finished = run_cli_process(*calibrate)
    assert finished.code == 0, finished.err
    assert read_manifest(folder).held_out.digest == before, "the stored table would not be found"
    with serving_with_energy(folder, tmp_path) as (_, client, _):
        assert client.get("/v1/model").json()["scores"] == ["fused", "msp", "energy"]
        schemas = client.get("/openapi.json").json()["components"]["schemas"]
        assert "energy" in schemas["Policy"]["properties"]["score"]["enum"]
        assert client.policy("shop", **BY_ENERGY)["calibration"] == "certified"
        served = client.scores(*IMAGES, tenant="shop")

        client.policy("between", alpha=0.3, **BY_ENERGY)
        assert client.settled("between")["calibration"] == "certified"
        assert client.predict(*IMAGES, tenant="between")["calibration"] == "certified"
        refusal = client.put("/v1/tenants/own", json=BY_ENERGY)
        assert_refused(refusal, 422, "no energy score", "`trustlora calibrate --tenant` adds it")

    steps = model.manifest.preprocessing
    pixels = steps.batch(steps.view(Image.open(io.BytesIO(image))) for image in IMAGES)
    mix = Mix.of(model.digest, model.adapters, coefficients(0.5))
    logits, _ = ReferenceRunner(model.network).run(mix, pixels)
    np.testing.assert_allclose(served, logsumexp(logits, axis=1), atol=1e-3)

    fresh = pictures.write_dataset(tmp_path / "fresh", 10, 10, seed=3)
    evaluate = ("evaluate", folder, *images(fresh), "--score", "energy", "--alpha", 0.5)
    finished = run_cli_process(*evaluate, "--resamples", 20, "--json", tmp_path / "out.json")
    assert finished.code == 0, finished.err
    assert json.loads((tmp_path / "out.json").read_text())["score"] == "energy"
    refused = run_cli_process(*evaluate, "--perturb", "score")
    assert (refused.code, "energy has none" in refused.err) == (1, True)
