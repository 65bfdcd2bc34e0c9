"""PEFT is the oracle for what an adapter's files mean."""

import warnings

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests.support.backbones import features_of, load_plainly, peft_adapter
from trustlora.engine.reference import ReferenceRunner
from trustlora.lora.adapter import Layer
from trustlora.lora.mix import Mix
from trustlora.lora.peft_files import read_adapter, write_adapter
from trustlora.model.backbone import Backbone
from trustlora.model.heads import Head
from trustlora.model.network import Network
from trustlora.model.source import local_source
from trustlora.training.lora import TrainableLora

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 28, 28, 3), np.uint8)


@pytest.fixture
def network(any_backbone):
    torch.manual_seed(0)
    backbone = Backbone(local_source(any_backbone))
    head = Head(backbone(torch.zeros(1, 3, 28, 28)).shape[1], 4)
    return Network(backbone, head, backbone.reference_preprocessing().at_size(28))


def assert_same_logits(network, adapters, chosen, peft_model):
    backend = ReferenceRunner(network)
    ours, _ = backend.run(Mix.of("base", adapters, chosen), PIXELS)
    theirs = network.head(features_of(peft_model, network.normalise(PIXELS))).numpy()
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
    assert np.abs(ours - network(PIXELS)[0].numpy()).max() > 5e-3, "the adapter does too little"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True},
        {"init_lora_weights": "gaussian", "lora_dropout": 0.3},
        {"rank_pattern": {"fc1": 5, "conv2": 2}, "alpha_pattern": {r"1\.attention.*|conv1": 20}},
        {"alpha_pattern": {"q_proj": 30, "^conv1": 1, ".*": 9}},
        pytest.param({"fan_in_fan_out": True}, marks=pytest.mark.filterwarnings("ignore:fan_in")),
    ],
    ids=["plain", "rslora", "gaussian", "patterns", "first pattern wins", "fan_in_fan_out"],
)
def test_an_adapter_that_peft_saved_gives_pefts_logits(network, any_backbone, options, tmp_path):
    theirs = peft_adapter(any_backbone, tmp_path, **options)
    adapters = {"a": read_adapter(tmp_path, network.backbone.layers)}
    assert_same_logits(network, adapters, {"a": 1}, theirs)


@pytest.mark.parametrize("weights", [(0.5, 0.5), (0.25, -0.75)])
def test_a_mix_gives_the_logits_of_pefts_exact_merge(network, any_backbone, weights, tmp_path):
    peft_adapter(any_backbone, tmp_path / "b", seed=1, r=2)
    theirs = peft_adapter(any_backbone, tmp_path / "a")
    theirs.load_adapter(tmp_path / "b", "b")
    theirs.add_weighted_adapter(["default", "b"], list(weights), "mix", combination_type="cat")
    theirs.set_adapter("mix")
    adapters = {name: read_adapter(tmp_path / name, network.backbone.layers) for name in "ab"}
    assert_same_logits(network, adapters, dict(zip("ab", weights, strict=True)), theirs.eval())


def test_peft_loads_ours(network, any_backbone, tmp_path):
    lora = TrainableLora(network.backbone, rank=2, train_a=False, seed=0)
    for b in lora.b:
        torch.nn.init.normal_(b, std=0.05)
    write_adapter(tmp_path, lora.adapter(), network.backbone.layers, str(any_backbone))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys.*")
        theirs = PeftModel.from_pretrained(load_plainly(any_backbone), tmp_path)
    assert_same_logits(network, {"a": lora.adapter()}, {"a": 1}, theirs)


def test_a_stored_adapter_survives_the_library_renaming_its_modules(
    network, any_backbone, tmp_path
):
    layers = network.backbone.layers
    checkpoint = load_file(any_backbone / "model.safetensors")
    assert all(f"{name}.weight" in checkpoint for name in layers)
    peft_adapter(any_backbone, tmp_path / "theirs", rank_pattern={"q_proj": 5, "^conv1": 2})
    adapter = read_adapter(tmp_path / "theirs", layers)
    write_adapter(tmp_path / "ours", adapter, layers, "backbone")
    renamed = {name: Layer(name, f"new.{name}", layer.shape) for name, layer in layers.items()}
    assert read_adapter(tmp_path / "ours", renamed).digest == adapter.digest
