import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from tests.support.pictures import samples
from tests.support.running import fit_arguments, run_cli, serving
from trustlora.model.folder import load_model
from trustlora.training import loop, resuming, stages
from trustlora.training.checkpoints import Checkpoints


def contents(folder):
    """Tensors by value, since safetensors writes metadata in no fixed order."""

    def read(path):
        if path.suffix != ".safetensors":
            return path.read_bytes()
        return {name: array.tobytes() for name, array in load_file(path).items()}

    return {path.relative_to(folder): read(path) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def fit(small_dataset, transformer, tmp_path):
    def run(out, *more, dataset=small_dataset, backbone=transformer):
        return run_cli(*fit_arguments(dataset, backbone, tmp_path / out, *more))

    return run


def test_the_adapters_learn_their_skills(model):
    def table(**chosen):
        return next(t for t in model.tables.values() if t.coefficients == chosen)

    covariate, semantic = table(covariate=1, semantic=0), table(covariate=0, semantic=1)
    negated = table(covariate=0.5, semantic=-0.5)
    on_unknowns = [t.scores["msp"][t.kinds == 2].mean() for t in (semantic, covariate, negated)]
    assert on_unknowns == sorted(on_unknowns)
    assert np.mean(covariate.wrong[covariate.kinds == 1]) < 0.1
    first, second = (next(iter(adapter.factors.values())).a for adapter in model.adapters.values())
    assert not torch.equal(first, second)


def test_few_images_on_a_convnet_serve_as_estimated(fit, convnet, tmp_path):
    finished = fit("out", "--traffic", "corrupted=0.1, unknown=0", backbone=convnet)
    assert finished.code == 0, finished.err
    assert "estimated" in finished.err
    with serving(tmp_path / "out", tmp_path / "state") as client:
        assert client.predict(*samples(3))["calibration"] == "estimated"
        assert client.policy("new")["traffic"] == {"corrupted": 0.1, "unknown": 0}
        assert client.put("/v1/tenants/new", json={"max_risk": 0.04}).status_code == 422


def test_a_folder_of_the_users_is_never_taken_for_checkpoints(fit, tmp_path):
    (tmp_path / "out.partial").mkdir()
    (tmp_path / "out.partial/notes.txt").touch()
    assert "holds other files" in fit("out").err
    assert (tmp_path / "out.partial/notes.txt").exists()


def test_an_interrupted_run_resumes_to_the_same_model(fit, tmp_path, monkeypatch):
    two_steps = "--adapter-epochs", 2  # A stage is stopped in its second step.
    assert fit("straight", *two_steps).code == 0
    monkeypatch.setattr(resuming, "_SECONDS_BETWEEN", 0)
    for name in ("task_loss", "damage_loss", "semantic_loss"):
        loss = getattr(stages, name)

        def interrupted(*arguments, loss=loss):
            if arguments[-1].position >= loop.BATCH_SIZE:
                raise KeyboardInterrupt
            return loss(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(stages, name, interrupted)
            assert fit("stopped", *two_steps).code == 130
    assert "other epochs" in fit("stopped", *two_steps, "--epochs", 3).err
    assert "Resuming" in fit("stopped", *two_steps).err
    assert contents(tmp_path / "stopped") == contents(tmp_path / "straight")
    assert not (tmp_path / "stopped.partial").exists()


def test_the_papers_recipe_is_augmix_at_rank_4_and_either_reports_its_gain(fit, tmp_path):
    for recipe, rank, unused in (("paper", 4, "damage_loss"), ("default", 8, "covariate_loss")):
        with mock.patch.object(stages, unused, pytest.fail):
            assert "accuracy on corrupted images went from" in fit(recipe, "--recipe", recipe).err
        config = tmp_path / recipe / "adapters/covariate/adapter_config.json"
        assert f'"r": {rank},' in config.read_text()


def test_saved_outputs_keep_their_order_and_an_earlier_releases_are_not_read(tmp_path):
    checkpoints = Checkpoints(tmp_path / "out")
    checkpoints.claim({})
    earlier = {"logits": np.zeros((2, 3)), "features": np.zeros((2, 5))}
    save_file(earlier, checkpoints.folder / "outputs-mix.safetensors")
    outputs = np.ones((2, 3)), np.ones((2, 4)), np.arange(2.0)
    np.testing.assert_equal(checkpoints.outputs("mix", lambda: outputs), outputs)
    np.testing.assert_equal(checkpoints.outputs("mix", pytest.fail), outputs)


def test_a_run_stopped_while_saving_replaces_only_its_own_files(fit, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        stop = mock.Mock(side_effect=KeyboardInterrupt)
        patch.setattr("trustlora.training.fit.write_manifest", stop)
        assert fit("out", "--adapters-out", tmp_path / "own").code == 130
    shutil.copytree(tmp_path / "own", tmp_path / "theirs")
    assert "theirs is not empty" in fit("out", "--adapters-out", tmp_path / "theirs").err
    finished = fit("out", "--adapters-out", tmp_path / "own")
    assert (finished.code, "Resuming" in finished.err) == (0, True)


def test_a_model_is_overwritten_only_on_request(fit, tmp_path):
    fit("out")
    before = contents(tmp_path / "out")
    refused = fit("out", "--seed", 1)
    assert (refused.code, "--overwrite" in refused.err) == (1, True)
    assert contents(tmp_path / "out") == before
    assert fit("out", "--seed", 1, "--overwrite", "--adapters-out", tmp_path / "beside").code == 0
    assert contents(tmp_path / "out") != before
    manifest = load_model(tmp_path / "out", torch.device("cpu")).manifest
    assert manifest.adapters["semantic"] == "../beside/semantic"


def test_unreadable_files_and_copies_are_listed_and_skipped(fit, small_dataset, tmp_path):
    dataset = shutil.copytree(small_dataset, tmp_path / "dataset")
    (dataset / "data/red/[bold]broken.png").write_text("not a picture")
    shutil.copy(dataset / "data/red/0.png", dataset / "data/red/again.png")
    finished = fit("out", dataset=dataset)
    assert "[bold]broken.png: Not an image" in finished.err
    assert "Skipped 1 exact cop" in finished.err
    record = json.loads((tmp_path / "out/model.json").read_text())["training"]
    assert record["training_images"] + record["calibration_images"] == 60


def test_calibration_images_may_not_be_the_training_ones(fit, small_dataset):
    assert "copies of the training" in fit("out", "--calibration", small_dataset / "data").err


def test_held_out_outliers_never_certify_unknowns(dataset, transformer, tmp_path):
    options = ["--outliers", dataset / "outliers", "--backbone", transformer, "--image-size", 28]
    more = ["--max-risk", 0.3, "--alpha-step", 1, "--table-share", 0.5, "--epochs", 0.2]
    run_cli("fit", dataset / "data", "--out", tmp_path / "out", *options, *more)
    with serving(tmp_path / "out", tmp_path / "state") as client:
        assert client.policy()["calibration"] == "estimated"
        assert client.policy(traffic={"unknown": 0})["calibration"] == "certified"


@pytest.mark.parametrize(
    ("options", "word"),
    [
        (["--epochs", "0"], "--epochs"),
        (["--max-risk", "nan"], "--max-risk"),
        (["--traffic", "lots"], "--traffic"),
        (["--traffic", "corrupted=0.8,unknown=0.8"], "more than 1"),
        (["--unknown", "no-such-folder"], "no-such-folder"),
        (["--no-adapters"], "--outliers"),
        (["--backbone", "."], "config.json"),
        (["--backbone", "../no/such/folder"], "not a folder"),
    ],
)
def test_a_bad_option_gets_one_line_and_writes_nothing(fit, tmp_path, options, word):
    finished = fit("out", *options)
    assert finished.code == 1
    assert word in finished.err
    assert len(finished.err.strip().splitlines()) == 1
    assert not list(tmp_path.iterdir())
