import json
import shutil
from contextlib import suppress

import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.fuzzing import altered_bytes, altered_json
from trustlora.errors import InvalidModel
from trustlora.model.backbone import Backbone
from trustlora.model.folder import load_model
from trustlora.model.manifest import read_manifest
from trustlora.model.source import local_source

CPU = torch.device("cpu")


@pytest.fixture
def copy(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "moved")


def test_a_model_can_be_moved_and_holds_no_pickle(copy, model):
    assert load_model(copy, CPU).digest == model.digest
    assert {path.suffix for path in copy.rglob("*") if path.is_file()} == {".json", ".safetensors"}


@pytest.mark.parametrize("damage", ["cut", "remove"])
@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("model.json", "model.json"),
        ("head.safetensors", "head.safetensors"),
        ("task/adapter_model.safetensors", "task"),
        ("adapters/semantic/adapter_config.json", "semantic"),
        ("tables/alpha-0.50.safetensors", "alpha-0.50"),
    ],
)
def test_a_damaged_file_is_named(copy, file, named, damage):
    if damage == "cut":
        (copy / file).write_bytes((copy / file).read_bytes()[:100])
    else:
        (copy / file).unlink()
    with pytest.raises(InvalidModel, match=named):
        load_model(copy, CPU)


def test_tables_are_bound_to_the_adapters_that_made_them(copy):
    shutil.copytree(copy / "adapters/covariate", copy / "adapters/semantic", dirs_exist_ok=True)
    with pytest.raises(InvalidModel, match="other weights"):
        load_model(copy, CPU)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda fields: fields.update(format_version=99), "Upgrade"),
        (lambda fields: fields.pop("labels"), "labels"),
        (lambda fields: fields["labels"].append("extra"), "head"),
        (lambda fields: fields["adapters"].pop("semantic"), "no semantic"),
        (lambda fields: fields["preprocessing"].update(view_size=8), "preprocessing"),
        (lambda fields: fields["backbone"].update(sha256="0"), "not those"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(copy, change, cause):
    fields = json.loads((copy / "model.json").read_text())
    change(fields)
    (copy / "model.json").write_text(json.dumps(fields))
    with pytest.raises(InvalidModel, match=cause):
        load_model(copy, CPU)


def test_a_classifiers_checkpoint_gives_the_features_that_its_head_saw(tmp_path):
    config = transformers.ViTConfig(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=32,
    )
    classifier = transformers.ViTForImageClassification(config).eval()
    classifier.save_pretrained(tmp_path)
    backbone, images = Backbone(local_source(tmp_path)), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(classifier.classifier(backbone(images)), classifier(images).logits)
    assert "vit.encoder.layer.0.attention.attention.query" in backbone.layers


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_an_altered_manifest_loads_or_is_refused(copy, model_folder, data):
    fields = json.loads((model_folder / "model.json").read_text())
    backbone = fields.pop("backbone")  # Another name for it could start a download.
    altered = data.draw(altered_json(fields)) | {"backbone": backbone}
    (copy / "model.json").write_text(json.dumps(altered))
    with suppress(InvalidModel):
        assert len(load_model(copy, CPU).manifest.labels) == 3


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_damage_to_a_manifest_is_read_or_refused(model_folder, tmp_path, data):
    text = (model_folder / "model.json").read_bytes()
    documents = altered_json(json.loads(text)).map(lambda fields: json.dumps(fields).encode())
    (tmp_path / "model.json").write_bytes(data.draw(altered_bytes(text) | documents))
    with suppress(InvalidModel):
        assert read_manifest(tmp_path).tables
