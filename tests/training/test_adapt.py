import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support import backbones, pictures
from tests.support.running import run_cli, serving
from trustlora.engine.reference import ReferenceRunner
from trustlora.lora.mix import Mix
from trustlora.lora.peft_files import read_adapter
from trustlora.training.checkpoints import Checkpoints
from trustlora.training.covariate import jensen_shannon
from trustlora.training.semantic import uniform_cross_entropy
from trustlora.training.stages import Trainer


def _logits(model, folder, images):
    adapters = {"own": read_adapter(folder, model.layers)} if folder else {}
    mix = Mix.of("", adapters, dict.fromkeys(adapters, 1))
    pixels = model.manifest.preprocessing.batch(map(np.asarray, images))
    return torch.tensor(ReferenceRunner(model.network).run(mix, pixels)[0])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return pictures.write_dataset(tmp_path_factory.mktemp("site"), 30, 1, seed=8)


def adapt(model_folder, data, out, *more):
    return run_cli("adapt", model_folder, "--data", data, "--out", out, *more)


def test_a_task_adapter_learns_a_cameras_colours(model, model_folder, tmp_path):
    random, truth = np.random.default_rng(0), torch.arange(180) % 3
    labels = [model.manifest.labels[number] for number in truth]
    images = [pictures.tinted(pictures.known(label, random), (90, 0, -60)) for label in labels]
    for number in range(90):
        (folder := tmp_path / "data" / labels[number]).mkdir(parents=True, exist_ok=True)
        images[number].save(folder / f"{number}.png")
    assert adapt(model_folder, tmp_path / "data", tmp_path / "a", "--epochs", 20).code == 0
    before, after = (
        (_logits(model, own, images[90:]).argmax(1) == truth[90:]).float().mean()
        for own in (None, tmp_path / "a")
    )
    assert after > before + 0.05
    assert not (tmp_path / "a.partial").exists()


def test_a_semantic_adapter_flattens_its_outliers(model, model_folder, site, tmp_path):
    more = "--objective", "semantic", "--outliers", site / "outliers", "--epochs", 10, "--rank", 2
    assert adapt(model_folder, site / "data", tmp_path / "a", *more).code == 0
    assert json.loads((tmp_path / "a/adapter_config.json").read_text())["r"] == 2
    strangers = [pictures.unknown(np.random.default_rng(seed)) for seed in range(20)]
    before, after = (_logits(model, own, strangers) for own in (None, tmp_path / "a"))
    assert uniform_cross_entropy(after) < uniform_cross_entropy(before)


def test_a_covariate_adapter_steadies_damaged_images(model, model_folder, site, tmp_path):
    more = "--objective", "covariate", "--epochs", 10
    assert adapt(model_folder, site / "data", tmp_path / "a", *more).code == 0
    random = np.random.default_rng(0)
    images = [pictures.known(label, random) for label in list(pictures.COLOURS) * 10]
    both = images + [image.rotate(30) for image in images]
    before, after = (_logits(model, own, both).view(2, 30, 3) for own in (None, tmp_path / "a"))
    assert jensen_shannon(after) < jensen_shannon(before)


def test_it_never_trains_on_the_models_calibration_images(model, model_folder, dataset, tmp_path):
    more = "--objective", "semantic", "--epochs", 0.01
    said = adapt(model_folder, dataset / "data", tmp_path / "a", *more).err
    assert f"on {model.manifest.training['training_images']:,} images" in said
    assert "synthetic" in said


def test_its_own_training_images_never_certify_it(model_folder, site, tmp_path):
    copy = shutil.copytree(model_folder, tmp_path / "model")
    other = pictures.write_dataset(tmp_path / "other", 3, 1, seed=9)
    for name, images in (("seen", site), ("unseen", other)):
        assert adapt(copy, images / "data", tmp_path / name, "--epochs", 1).code == 0
    assert run_cli("calibrate", copy, "--data", site / "data", "--alpha-step", 1).code == 0
    with serving(copy, tmp_path / "state") as client:
        for name, standing in (("seen", "estimated"), ("unseen", "certified")):
            client.upload(name, backbones.adapter_files(tmp_path / name))
            client.policy(weights={name: 1}, coverage=0.5, traffic={"unknown": 0})
            assert client.settled()["calibration"] == standing


def test_what_would_be_idle_or_lose_files_is_refused(model_folder, site, tmp_path):
    for out, more, words in (
        (tmp_path / "a", ("--outliers", site / "outliers"), "--objective semantic"),
        (tmp_path / "a", ("--rank", 0), "--rank"),
        (site, (), "not empty"),
        (site / "data/red/0.png/a", (), "is a file"),
        (model_folder / "task", ("--overwrite",), "part of the model"),
    ):
        finished = adapt(model_folder, site / "data", out, *more)
        assert finished.code == 1
        assert words in finished.err
    strange = shutil.copytree(site / "data", tmp_path / "strange")
    shutil.copytree(site / "unknown", strange / "pink")
    assert "the model's labels are" in adapt(model_folder, strange, tmp_path / "a").err


def test_a_stopped_run_replaces_only_what_it_wrote(model_folder, site, tmp_path, monkeypatch):
    def stopped_in(place, name):
        with monkeypatch.context() as patch:
            patch.setattr(place, name, mock.Mock(side_effect=KeyboardInterrupt))
            assert adapt(model_folder, site / "data", out, "--epochs", 1).code == 130

    out = tmp_path / "a"
    stopped_in(Trainer, "adapter")
    shutil.copytree(model_folder / "adapters/semantic", out)
    theirs = backbones.adapter_files(out)
    assert "not empty" in adapt(model_folder, site / "data", out, "--epochs", 1).err
    assert backbones.adapter_files(out) == theirs

    out.rename(tmp_path / "theirs")
    stopped_in(Checkpoints, "discard")
    assert "Resuming" in adapt(model_folder, site / "data", out, "--epochs", 1).err
    assert not (tmp_path / "a.partial").exists()
