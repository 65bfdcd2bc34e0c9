"""A head's scores come through every fast path, on the CPU and on CUDA."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import pictures
from tests.support.engines import COSTS, engine_for, replaying
from trustlora.engine.backends.eager import EagerRunner
from trustlora.engine.reference import ReferenceRunner
from trustlora.errors import InvalidInput
from trustlora.lora.mix import Mix
from trustlora.model.backbone import Backbone
from trustlora.model.heads import NeighbourHead, TextHead
from trustlora.model.network import Network, pick_device
from trustlora.model.source import local_source
from trustlora.training.lora import TrainableLora

PIXELS = np.stack([np.asarray(pictures.noise(28, 28, seed)) for seed in range(3)])
CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
PATHS = [
    pytest.param("cpu", {"record": replaying}, 1e-4, id="graphs"),
    pytest.param("cpu", {"backend": "onnx"}, 1e-4, id="onnx"),
    pytest.param("cuda", {}, 1e-4, id="cuda", marks=CUDA),
    pytest.param("cuda", {"precision": "float16"}, 3e-3, id="cuda-half", marks=CUDA),
]


@pytest.mark.parametrize("name", ["clip", "siglip", "transformer"])
@pytest.mark.parametrize(("device", "options", "tolerance"), PATHS)
def test_a_heads_scores_are_the_references(request, model, name, device, options, tolerance):
    backbone = Backbone(local_source(request.getfixturevalue(name)))
    torch.manual_seed(0)
    width = backbone(torch.zeros(1, 3, 28, 28)).shape[1]
    head = TextHead(width, 3)
    if name == "transformer":
        bank = torch.nn.functional.normalize(torch.randn(50, width))
        head = NeighbourHead.of(head.state_dict() | {"bank": bank, "k": torch.tensor(3)})
    lora = TrainableLora(backbone, 2, train_a=False, seed=0)
    for b in lora.b:
        torch.nn.init.normal_(b, std=0.1)
    mixes = [Mix.of("", {"a": lora.adapter()}, {"a": c}) for c in (1, 0, -1)]
    network = Network(backbone, head, model.manifest.preprocessing).to(pick_device(device))
    pairs = zip(mixes, PIXELS, strict=True)
    expected = np.array([ReferenceRunner(network).run(mix, p[None])[2:] for mix, p in pairs])
    assert expected.shape == (len(PIXELS), len(head.score_names), 1)

    engine = engine_for(replace(model, network=network, adapters={}), **options)
    for way in ("per_row", "merged"):
        engine.choice = replace(engine.choice, costs=COSTS[way])
        found = np.column_stack(engine.launch(mixes, list(PIXELS))().arrays[2:-1])
        np.testing.assert_allclose(found, expected[..., 0], atol=tolerance)


def test_a_path_that_moves_only_a_heads_score_is_never_used(model, siglip, monkeypatch):
    network = Network(Backbone(local_source(siglip)), TextHead(32, 3), model.manifest.preprocessing)
    scores = dict.fromkeys(TextHead.score_names, np.array([0.34, 0.342]))
    tables = {mix: replace(table, scores=scores) for mix, table in model.tables.items()}
    merged = EagerRunner.merged

    def shifted(*arguments):
        features, patches = merged(*arguments)
        return features, patches.flip(-1)

    monkeypatch.setattr(EagerRunner, "merged", shifted)
    with pytest.raises(InvalidInput, match="gl_mcm scores are too far off"):
        engine_for(replace(model, network=network, adapters={}, tables=tables))
