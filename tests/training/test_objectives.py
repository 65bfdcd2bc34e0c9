from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import entropy
from torch.func import functional_call

from trustlora.model.backbone import Backbone
from trustlora.model.heads import Head
from trustlora.model.network import Network
from trustlora.model.source import local_source
from trustlora.training import loop
from trustlora.training.covariate import jensen_shannon
from trustlora.training.loop import rows_at
from trustlora.training.lora import TrainableLora
from trustlora.training.semantic import uniform_cross_entropy
from trustlora.training.task import task_loss

LOGITS = np.random.default_rng(0).normal(0, 3, (3, 5, 4))


def test_jensen_shannon_matches_scipy():
    views = softmax(LOGITS, axis=-1)
    expected = (entropy(views.mean(0), axis=-1) - entropy(views, axis=-1).mean(0)).mean()
    assert jensen_shannon(torch.tensor(LOGITS)).item() == pytest.approx(expected)


def test_outlier_exposure_is_cross_entropy_against_uniform():
    expected = np.log(4) + entropy(np.full((5, 4), 0.25), softmax(LOGITS[0], axis=1), axis=1).mean()
    assert uniform_cross_entropy(torch.tensor(LOGITS[0])).item() == pytest.approx(expected)


@pytest.mark.parametrize("train_a", [True, False])
def test_gradients_equal_those_through_merged_weights(any_backbone, train_a):
    torch.manual_seed(0)
    backbone = Backbone(local_source(any_backbone)).double()
    lora = TrainableLora(backbone, rank=2, train_a=train_a, seed=0).double()
    for b in lora.b:
        torch.nn.init.normal_(b, std=0.05)
    images = torch.randn(3, 3, 28, 28, dtype=torch.double)
    trained = [parameter for parameter in lora.parameters() if parameter.requires_grad]
    untouched = backbone(images)

    with lora.attached(backbone):
        ours = torch.autograd.grad(backbone(images).sin().sum(), trained)
    merged = {}
    for name, a, b in zip(lora.adapter().factors, lora.a, lora.b, strict=True):
        key = f"module.{backbone.layers[name].module_path}.weight"
        merged[key] = backbone.layer(name).weight + torch.einsum("or,r...->o...", b, a)
    expected = torch.autograd.grad(functional_call(backbone, merged, images).sin().sum(), trained)
    torch.testing.assert_close(ours, expected)
    assert torch.equal(backbone(images), untouched)


@given(st.integers(1, 40), st.integers(1, 40))
def test_each_epoch_visits_every_row_once(count, length):
    stream = np.concatenate([rows_at(step * length, length, count, 0) for step in range(count)])
    assert (np.sort(stream.reshape(length, count)) == np.arange(count)).all()


@pytest.mark.parametrize("train_a", [True, False])
def test_gradients_in_bfloat16_point_the_same_way(any_backbone, train_a, monkeypatch):
    torch.manual_seed(0)
    backbone, random = Backbone(local_source(any_backbone)), np.random.default_rng(0)
    width = backbone(torch.zeros(1, 3, 28, 28)).shape[1]
    network = Network(backbone, Head(width, 3), backbone.reference_preprocessing().at_size(28))
    torch.nn.init.normal_(network.head.weight, std=0.1)
    lora = TrainableLora(backbone, rank=2, train_a=train_a, seed=0)
    size = network.preprocessing.view_size
    views = list(random.integers(0, 256, (8, size, size, 3), np.uint8))
    batch, gradients = loop.Batch(views, torch.arange(8) % 3, np.arange(8), 0, random), []
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(loop, "_training_dtype", lambda _, own=dtype: own)
        lora.zero_grad()
        loop.backward_in_pieces(network, lora, partial(task_loss, network), batch)
        gradients.append(torch.cat([b.grad.flatten() for b in lora.b]))
    assert not torch.equal(*gradients)
    assert torch.cosine_similarity(*gradients, dim=0) > 0.95
