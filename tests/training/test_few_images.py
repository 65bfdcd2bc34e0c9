"""`fit --quick`, the adapters' report, the stand-ins for unknown classes, and `calibrate --add`."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from tests.support import pictures
from tests.support.running import run_cli, serving
from tests.support.tables import simulate
from trustlora.calibration.held_out_file import open_model_images
from trustlora.decision.left_out import without_own_class
from trustlora.decision.traffic import Kind
from trustlora.model.folder import load_model
from trustlora.training.damage import damage
from trustlora.training.gains import describe_gains


def loaded(folder):
    return load_model(folder, torch.device("cpu"))


def images_of(folder):
    held_out = open_model_images(loaded(folder))
    both = [view.tobytes() for view in held_out.known + held_out.unknown]
    held_out.known.file.close()
    return held_out, dict(zip(both, [*held_out.known_roles, *held_out.unknown_roles], strict=True))


@pytest.fixture(scope="module")
def quick(tmp_path_factory, transformer):
    root = pictures.write_dataset(tmp_path_factory.mktemp("few"), per_class=100, unknowns=60)
    options = "--backbone", transformer, "--image-size", 28, "--max-risk", 0.1
    finished = run_cli("fit", root / "data", "--out", root / "model", "--quick", *options)
    assert finished.code == 0, finished.err
    return root


def test_a_quick_model_is_a_head_that_serves_and_most_held_out_images_certify(quick, tmp_path):
    model = loaded(quick / "model")
    (table,) = model.tables.values()
    assert not model.adapters
    assert not model.task_delta.factors
    assert table.certifies[table.kinds == Kind.CLEAN].sum() == 125
    with serving(quick / "model", tmp_path) as client:
        reply = client.predict(*pictures.samples(30))
        labels = [result["label"] for result in reply["results"]]
        assert np.mean(np.array(labels) == list(pictures.COLOURS) * 10) > 0.9
        assert reply["calibration"] == "estimated"
        assert client.policy(max_risk=0.1, traffic={"unknown": 0})["calibration"] == "certified"


@pytest.mark.parametrize("flag", [("--epochs", 2), ("--recipe", "paper"), ("--method", "sagd")])
def test_quick_refuses_what_it_would_ignore(quick, flag):
    finished = run_cli("fit", quick / "data", "--out", quick / "other", "--quick", *flag)
    assert finished.code
    assert flag[0] in finished.err


def test_left_out_classes_stand_in_until_real_unknowns_are_added(quick, tmp_path):
    folder = shutil.copytree(quick / "model", tmp_path / "model")
    assert all(table.has_left_out for table in loaded(folder).tables.values())
    before, roles = images_of(folder)
    roles = dict(list(roles.items())[: len(before.known)])

    finished = run_cli("calibrate", folder, "--add", "--unknown", quick / "unknown")
    assert "max_risk 0.1: certified" in finished.out + finished.err
    assert not any(table.has_left_out or table.trust for table in loaded(folder).tables.values())
    more = pictures.write_dataset(tmp_path / "more", per_class=10, unknowns=0, seed=5)
    shutil.copytree(quick / "data/red", more / "data/red/old")
    assert run_cli("calibrate", folder, "--add", "--data", more / "data").code == 0
    after, later = images_of(folder)
    assert (len(after.known), len(after.unknown)) == (len(before.known) + 30, 60)
    assert roles.items() <= later.items()
    assert not np.isin(after.groups[: len(before.known)], after.known.groups[-30:]).any()
    again = run_cli("calibrate", folder, "--add", "--data", more / "data")
    assert "among the earlier ones" in again.err


def test_commands_use_a_stored_tenant_and_a_dry_run_shows_each(quick, model_folder, tmp_path):
    fresh = pictures.write_dataset(tmp_path / "fresh", per_class=40, unknowns=20, seed=6)
    files, state = sorted((fresh / "data").glob("*/1.png")), ("--state-dir", tmp_path / "state")
    with serving(quick / "model", state[1]) as client:
        client.policy("shop", max_risk=0.2, accept_labels=["red"], traffic={"unknown": 0})
        served = client.predict(*(file.read_bytes() for file in files), tenant="shop")["results"]
    offline = run_cli("predict", *files, "--tenant", "shop", *state, "--format", "jsonl")
    rows = list(map(json.loads, offline.out.splitlines()))
    assert [(r["reason"], r["threshold"]) for r in rows] == [
        (r["reason"], r["threshold"]) for r in served
    ]
    assert {row["reason"] for row in rows} == {None, "label"}
    assert "max_risk 0.2, accepting only red: certified" in offline.err
    other = run_cli("predict", *files, "--tenant", "shop", *state, "--model", model_folder)
    assert "is another model" in other.err
    assert "only for a --tenant" in run_cli("predict", *files, *state).err
    copy = shutil.copytree(quick / "model", tmp_path / "copy")
    on_copy = "predict", *files, "--tenant", "shop", *state, "--model", copy
    assert "Note:" not in run_cli(*on_copy).err
    assert run_cli("calibrate", copy, "--data", fresh / "data").code == 0
    assert "so may its thresholds" in run_cli(*on_copy).err
    assert "no tenant named" in run_cli("predict", *files, "--tenant", "none", *state).err

    options = "--data", fresh / "data", "--json", tmp_path / "out.json", "--resamples", 20
    assert run_cli("evaluate", "--tenant", "shop", *state, *options).code == 0
    figures = json.loads((tmp_path / "out.json").read_text())
    assert (figures["max_risk"], figures["accept_labels"]) == (0.2, ["red"])

    tried = run_cli("calibrate", quick / "model", "--data", fresh / "data", "--dry-run", *state)
    assert re.search(r"Before, shop: .*certified.*\nshop: ", tried.out + tried.err)
    own = "calibrate", quick / "model", "--tenant", "shop", *state, "--add"
    assert "no images of its own" in run_cli(*own, "--data", fresh / "data").err
    assert run_cli(*own[:-1], "--data", fresh / "data").code == 0
    added = run_cli(*own, "--unknown", fresh / "unknown")
    assert "on 120 images, a corrupted copy of each, and 20 of" in added.out + added.err


@given(st.integers(2, 6), st.integers(0, 99))
def test_a_stand_in_is_never_taken_for_its_own_class(classes, seed):
    random = np.random.default_rng(seed)
    logits, labels = random.normal(size=(20, classes)), random.integers(classes, size=20)
    assert (without_own_class(logits, labels).argmax(axis=1) != labels).all()


@given(st.integers(16, 50), st.integers(0, 99))
def test_damage_keeps_the_shape_and_follows_its_seed(size, seed):
    views = [np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)] * 8
    once, again = (np.stack(damage(views, np.random.default_rng(seed))) for _ in range(2))
    assert (once.shape, once.dtype) == ((8, size, size, 3), np.uint8)
    assert (once == again).all()
    assert (once != views).any()


def test_the_report_agrees_with_scikit_learn_and_owns_up_to_no_gain():
    base, other = (simulate(np.random.default_rng(seed)) for seed in range(2))
    covariate, semantic = describe_gains(base, base, other).splitlines()
    assert "covariate adapter gained nothing" in covariate
    rows = other.kinds != Kind.CORRUPTED
    auroc = roc_auc_score(other.kinds[rows] == Kind.CLEAN, other.scores["fused"][rows])
    assert f"to {100 * auroc:.1f} (" in semantic
