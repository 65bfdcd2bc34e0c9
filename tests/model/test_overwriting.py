"""Another model's files are copied over those that are served."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.support.pictures import samples
from tests.support.running import serving
from trustlora.errors import InvalidModel
from trustlora.model.backbone import Backbone
from trustlora.model.folder import load_model
from trustlora.model.manifest import read_manifest, write_manifest
from trustlora.model.source import Source, local_source

IMAGES = samples(4)


@pytest.fixture
def folder(model_with_images, transformer, tmp_path):
    """A model with its backbone inside."""
    folder = shutil.copytree(model_with_images, tmp_path / "model")
    shutil.copytree(transformer, folder / "backbone", dirs_exist_ok=True)
    manifest = read_manifest(folder)
    backbone = manifest.backbone.model_copy(update={"bundled": "backbone"})
    write_manifest(folder, manifest.model_copy(update={"backbone": backbone}))
    return folder


def overwrite_weights(backbone):
    path = backbone / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    others = {name: tensor.flip(-1) if tensor.ndim else tensor for name, tensor in tensors.items()}
    path.write_bytes(safetensors.torch.save(others, {"format": "pt"}))


def test_answers_and_later_merges_keep_the_weights_that_were_verified(folder, tmp_path):
    def answers(client):
        results = client.predict(*IMAGES, trust=True, alpha=1)["results"]
        trust = [result["trust"]["score"] for result in results]
        return client.scores(*IMAGES) + client.scores(*IMAGES, alpha=0) + trust

    with serving(folder, tmp_path) as client:
        expected = answers(client)
    with serving(folder, tmp_path) as client:
        overwrite_weights(folder / "backbone")
        assert answers(client) == pytest.approx(expected, abs=0.01)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("kind", ["transformer", "convnet", "clip"])
def test_no_checkpoint_stays_mapped(kind, request, tmp_path):
    copy = shutil.copytree(request.getfixturevalue(kind), tmp_path / "backbone")
    backbone = Backbone(local_source(copy))
    assert backbone.layers
    assert str(copy) not in Path("/proc/self/maps").read_text()


def test_weights_that_change_between_their_digest_and_their_load_are_refused(folder, monkeypatch):
    digest = Source.digest

    def digest_then_overwrite(source):
        found = digest(source)
        overwrite_weights(source.folder)
        return found

    monkeypatch.setattr(Source, "digest", digest_then_overwrite)
    with pytest.raises(InvalidModel, match="changed while they were being loaded"):
        load_model(folder, torch.device("cpu"))


@pytest.mark.parametrize("change", [lambda b: b[:128] + b[:127:-1], lambda b: b[:-5000]])
def test_no_table_is_made_from_images_that_changed(folder, tmp_path, change, caplog):
    views = folder / "held-out/views.npy"
    with serving(folder, tmp_path) as client:
        views.write_bytes(change(views.read_bytes()))
        client.policy("shop", alpha=0.4)
        assert client.settled("shop")["calibration"] == "estimated"
        assert client.predict(*IMAGES)["calibration"] == "certified"
    assert "views.npy has changed since the model was loaded. Restart" in caplog.text
    with closing(sqlite3.connect(tmp_path / "trustlora.db")) as database:
        assert database.execute("SELECT * FROM calibration_tables").fetchall() == []
