from dataclasses import replace

import pytest
import torch

from tests.support import backbones
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.lora.peft_files import read_adapter
from trustlora.model.backbone import Backbone
from trustlora.model.heads import Head
from trustlora.model.network import Network
from trustlora.model.source import local_source


@pytest.fixture(scope="module")
def subject(model, any_backbone, tmp_path_factory):
    """A model on either backbone, and mixes of six adapters of different ranks and layers."""
    backbone = Backbone(local_source(any_backbone))
    torch.manual_seed(0)
    head = Head(backbone(torch.zeros(1, 3, 28, 28)).shape[1], 3)
    folder, adapters = tmp_path_factory.mktemp("adapters"), {}
    for seed in range(6):
        backbones.peft_adapter(any_backbone, folder / str(seed), seed, r=1 + seed % 3)
        factors = read_adapter(folder / str(seed), backbone.layers).factors
        adapters[str(seed)] = Adapter(dict(list(factors.items())[seed % 2 :: 1 + seed % 2]))
    chosen = [
        {"0": 1},
        {"0": 0.3, "1": -0.7},
        {},
        {"2": 2, "3": 1},
        {"4": 1, "5": 1},
        {"3": 1},
        {"0": 1},
    ]
    network = Network(backbone, head, model.manifest.preprocessing)
    return replace(model, network=network, adapters={}), [Mix.of("", adapters, c) for c in chosen]
