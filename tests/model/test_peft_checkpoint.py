"""A PEFT folder as a backbone, against PEFT's own answers."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image

from tests.support import backbones
from tests.support.running import run_cli
from trustlora.errors import InvalidAdapter, InvalidModel
from trustlora.lora.peft_files import parse_adapter
from trustlora.model.backbone import Backbone
from trustlora.model.classifier import checkpoint_labels
from trustlora.model.folder import load_model
from trustlora.model.peft_checkpoint import find_backbone

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 48, "image_size": 28, "patch_size": 7}
PROCESSOR = transformers.ViTImageProcessor(size={"height": 28, "width": 28})
PIXELS = torch.randn(3, 3, 28, 28, generator=torch.Generator().manual_seed(0))
# As transformers 4 had them.
OLD_NAMES = {
    "vit.layers.": "vit.encoder.layer.",
    "q_proj": "attention.query",
    "v_proj": "attention.value",
}


def train(root, base_labels=0, **options):
    """As PEFT's tutorial does, with random steps for training. Returns PEFT's model."""
    torch.manual_seed(0)
    kind = transformers.ViTForImageClassification if base_labels else transformers.ViTModel
    kind(transformers.ViTConfig(**SIZES, num_labels=base_labels or 2)).save_pretrained(
        root / "base"
    )
    PROCESSOR.save_pretrained(root / "base")
    module = transformers.AutoModelForImageClassification.from_pretrained(
        root / "base", num_labels=3, ignore_mismatched_sizes=True
    )
    usual = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["classifier"]}
    model = get_peft_model(module, LoraConfig(r=4, lora_alpha=16, **usual | options))
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    model.save_pretrained(root / "adapter")
    return model.eval()


def rename(folder, names):
    path, renamed = folder / "adapter_model.safetensors", {}
    for key, tensor in safetensors.torch.load(path.read_bytes()).items():
        for new, old in names.items():
            key = key.replace(new, old)
        renamed[key] = tensor
    safetensors.torch.save_file(renamed, path)
    return list(renamed)


@pytest.fixture
def tutorial(tmp_path):
    return tmp_path / "adapter", train(tmp_path)


@pytest.mark.parametrize("names", [{}, OLD_NAMES], ids=["present names", "older names"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"base_labels": 5},
        {"bias": "lora_only", "modules_to_save": ["classifier", "layernorm_after"]},
    ],
    ids=["tutorial", "another head", "more than a head"],
)
def test_it_gives_pefts_logits(tmp_path, options, names):
    model = train(tmp_path, **options)
    keys = rename(tmp_path / "adapter", names)
    assert any("encoder.layer.0.attention.attention.query" in key for key in keys) == bool(names)
    source = find_backbone(str(tmp_path / "adapter"))
    assert checkpoint_labels(source).names == ["0", "1", "2"]
    with torch.no_grad():
        torch.testing.assert_close(
            Backbone(source, as_classifier=True)(PIXELS), model(PIXELS).logits
        )


def test_one_with_no_head_is_a_backbone(transformer, tmp_path):
    model = backbones.peft_adapter(transformer, tmp_path)
    source = find_backbone(str(tmp_path))
    assert checkpoint_labels(source) is None
    torch.testing.assert_close(Backbone(source)(PIXELS), backbones.features_of(model, PIXELS))
    assert find_backbone(str(tmp_path)).digest() == source.digest()  # Or `fit` could not resume.


def test_the_uploads_error_leads_to_a_model_that_needs_no_other_files(tutorial, small_dataset):
    folder, peft_model = tutorial
    with pytest.raises(InvalidAdapter, match="trustlora fit DATA --backbone"):
        parse_adapter(**backbones.adapter_files(folder), layers={})
    out = folder.with_name("model")
    command = ("fit", small_dataset / "data", "--backbone", folder, "--out", out, "--no-adapters")
    assert '"id2label"' in run_cli(*command).err
    labels = ["red", "blue", "green"]
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(labels))}))
    assert (finished := run_cli(*command)).code == 0, finished.err
    for used in (folder, folder.with_name("base")):
        shutil.rmtree(used)

    model, picture = (
        load_model(out, torch.device("cpu")),
        Image.open(small_dataset / "unknown/0.png"),
    )
    steps = model.manifest.preprocessing
    assert model.manifest.labels == labels
    with torch.no_grad():
        expected = peft_model(**PROCESSOR(picture, return_tensors="pt")).logits
        np.testing.assert_allclose(
            model.network(steps.batch([steps.view(picture)]))[0], expected, atol=0.02
        )


def test_what_cannot_be_merged_names_its_cure(tutorial):
    folder, _ = tutorial
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text())

    def refused(words):
        with pytest.raises(InvalidModel, match=words):
            Backbone(find_backbone(str(folder)), as_classifier=True)

    for change, words in [
        ({"use_dora": True}, "DoRA.*merge_and_unload"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": str(folder)}, "It is the base of"),
    ]:
        path.write_text(json.dumps(config | change))
        refused(words)
    path.write_text(json.dumps(config))
    (folder / "config.json").write_text('{"id2label": {"0": "a", "1": "b"}}')
    refused('3 outputs.*"0" to "2"')
    (folder / "config.json").unlink()
    rename(folder, {"classifier.bias": "neck.bias"})
    refused("neck.bias matches nothing")
    rename(folder, {"neck.bias": "classifier.original_module.bias"})
    refused("no weights for classifier.bias")
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    refused("Pickled weights")


def test_a_folder_with_both_a_model_and_an_adapter_is_refused(tutorial):
    folder, _ = tutorial
    base = shutil.copytree(folder, folder.with_name("base"), dirs_exist_ok=True)
    for given in (base, folder):  # It is the adapter's base too.
        with pytest.raises(InvalidModel, match="both a whole model and an adapter"):
            find_backbone(str(given))


def test_a_path_near_the_adapter_leads_to_its_folder(tutorial):
    folder, _ = tutorial
    with pytest.raises(InvalidModel, match=r"is a file\. Give the folder"):
        find_backbone(str(folder / "adapter_model.safetensors"))
    with pytest.raises(InvalidModel, match="Give a folder in it: adapter, base"):
        find_backbone(str(folder.parent))
