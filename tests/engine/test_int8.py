"""The arithmetic of int8, and the choice of it at start."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import backbones, pictures
from tests.support.engines import backend_for
from trustlora.engine import autotune, int8_choice
from trustlora.engine.backends import int8, int8_export, onnx_export
from trustlora.engine.backends.int8 import Int8Runner
from trustlora.engine.backends.onnx_sessions import open_session
from trustlora.engine.cpu import using_threads
from trustlora.engine.lanes import Lanes
from trustlora.engine.numerical_check import NumericalCheck
from trustlora.engine.reference import ReferenceRunner
from trustlora.errors import InvalidInput
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.lora.peft_files import read_adapter
from trustlora.model.backbone import Backbone
from trustlora.model.heads import Head, TextHead
from trustlora.model.network import Network
from trustlora.model.source import local_source
from trustlora.settings import Settings

PIXELS = torch.tensor(np.stack([np.asarray(pictures.noise(28, 28, seed)) for seed in range(6)]))


def network_of(folder, model, head=Head):
    backbone = Backbone(local_source(folder))
    torch.manual_seed(0)
    width = backbone(torch.zeros(1, 3, 28, 28)).shape[1]
    return Network(backbone, head(width, 3), model.manifest.preprocessing)


def adapter_for(network, folder, seed=0, **options):
    """A random adapter on every layer, and PEFT's model with it."""
    peft = backbones.peft_adapter(network.backbone.source.folder, folder, seed, **options)
    return read_adapter(folder, network.backbone.layers), peft


def gap(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def network(transformer, model):
    return network_of(transformer, model)


@pytest.fixture(scope="module")
def runner(network):
    return Int8Runner(network, 2)


@pytest.fixture(scope="module")
def mixes(network, tmp_path_factory):
    """Of adapters with different ranks, one of which leaves half the layers alone."""
    whole, _ = adapter_for(network, tmp_path_factory.mktemp("whole"))
    other, _ = adapter_for(network, tmp_path_factory.mktemp("half"), 1, r=1)
    adapters = {"whole": whole, "half": Adapter(dict(list(other.factors.items())[1::2]))}
    chosen = [{"whole": 1}, {}, {"half": 2}, {"whole": 0.3, "half": -0.7}, {"whole": -1}]
    return [Mix.of("", adapters, own) for own in [*chosen, {"whole": 1, "half": 1}]]


def test_it_is_pefts_model_with_torchs_fake_quantisation_on_the_base(network, runner, tmp_path):
    adapter, peft = adapter_for(network, tmp_path)
    images = network.normalise(PIXELS.numpy())
    in_floats = backbones.features_of(peft, images)

    def quantised(_, inputs):
        low, high = min(float(inputs[0].min()), 0), max(float(inputs[0].max()), 0)
        scale = (high - low) / 255
        return torch.fake_quantize_per_tensor_affine(inputs[0], scale, round(-low / scale), 0, 255)

    for layer in (own for own in peft.modules() if hasattr(own, "base_layer")):
        if isinstance(base := layer.base_layer, torch.nn.Linear):
            pairs = base.weight[:, ::2] + base.weight[:, 1::2]
            scales = torch.maximum(base.weight.abs().amax(1), pairs.abs().amax(1)) / 127
            zeros = torch.zeros(len(scales), dtype=torch.int32)
            base.weight.data = torch.fake_quantize_per_channel_affine(
                base.weight.data, scales, zeros, 0, -127, 127
            )
            base.register_forward_pre_hook(quantised)
    # The last MLP sees the class token alone, and takes its scale from that.
    peft.encoder.layer[-1].mlp.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
    expected = torch.cat([backbones.features_of(peft, image[None]) for image in images])

    (found,) = runner.run(PIXELS, [Mix.of("", {"a": adapter}, {"a": 1})] * len(PIXELS))
    assert gap(found, expected) < gap(found, in_floats) / 10


def test_each_image_gets_its_own_mixs_features(network, runner, mixes):
    reference, (found,) = ReferenceRunner(network), runner.run(PIXELS, mixes)
    for row, image, own in zip(found, PIXELS.numpy(), mixes, strict=True):
        gaps = [gap(row, torch.tensor(reference.run(mix, image[None])[1])) for mix in mixes]
        assert mixes[np.argmin(gaps)] is own
        assert min(gaps) < 0.03


def test_batch_mates_and_threads_change_no_bit(runner, mixes):
    alone = torch.cat([runner.run(p[None], [m])[0] for p, m in zip(PIXELS, mixes, strict=True)])
    random = np.random.default_rng(0)
    for threads, size in [(1, 6), (2, 1), (2, 2), (2, 5), (3, 6)]:
        places = random.permutation(len(mixes))[:size]
        with using_threads(threads):
            (found,) = runner.run(PIXELS[places], [mixes[place] for place in places])
        assert torch.equal(found, alone[places])


def test_lanes_that_share_adapters_keep_their_own_coefficients_and_outputs(runner, mixes):
    adapters = {str(place): adapter for place, (adapter, _) in enumerate(mixes[3].parts)}
    blends = [Mix.of("", adapters, {"0": c, "1": 1 - c}) for c in np.linspace(0.1, 0.9, 6)]

    def features(place):
        return runner.run(PIXELS[:1], [blends[place]])[0]

    alone = [features(place).clone() for place in range(6)]
    assert len(torch.cat(alone).unique(dim=0)) == 6
    with ThreadPoolExecutor(4) as lanes:
        together = list(lanes.map(features, [*range(6)] * 30))
    assert torch.equal(torch.cat(together), torch.cat(alone * 30))


@settings(max_examples=20)
@given(st.integers(1, 70), st.integers(1, 9), st.sampled_from([0, 1, 100]), st.integers(0, 99))
def test_the_largest_products_are_exact(width, height, mean, seed):
    random = torch.Generator().manual_seed(seed)
    weight = torch.randn(20, width, generator=random) + mean * torch.tensor([[1], [-1]] * 10)
    levels, scales, _ = int8_export.quantise(weight)
    assert ((levels.T * scales[:, None] - weight).abs() <= 0.501 * scales[:, None]).all()
    # This holds on a processor that would not saturate anyway, too.
    assert np.abs(np.add.reduceat(levels.numpy(), range(0, width, 2), dtype=int)).max() <= 128

    ones = torch.ones(height, width)  # Each becomes the largest level.
    graph = onnx_export.trace(int8._Product(weight), {"rows": ones}, ["sums"], {})
    (sums,) = open_session(graph, torch.device("cpu"), 1).run(None, {"rows": ones.numpy()})
    np.testing.assert_allclose(sums, ones @ levels.float() * scales, rtol=1e-5)


def test_a_kernel_that_saturates_is_not_used(network, monkeypatch):
    assert int8.why_unsuited(network) is None
    clipped = SimpleNamespace(run=lambda *_: [np.full((64, 64), 32 * 32767 / (2 * 255 * 127))])
    monkeypatch.setattr(int8, "open_session", lambda *_: clipped)
    monkeypatch.setattr(int8, "_products_saturate", int8._products_saturate.__wrapped__)
    assert "saturate" in int8.why_unsuited(network)


def test_old_banks_leave_and_come_back_the_same(runner, mixes, monkeypatch):
    (before,) = runner.run(PIXELS, mixes)
    monkeypatch.setattr(int8, "_MOST_BYTES", 0)
    runner._banks.clear()
    assert torch.equal(runner.run(PIXELS, mixes)[0], before)
    assert len(runner._banks) == 1


@pytest.mark.parametrize("name", ["clip", "timm"])
def test_other_backbones_agree_with_float32(request, model, name, tmp_path):
    if name == "timm":
        sizes = {"img_size": 28, "patch_size": 7, "depth": 2, "init_values": 0.5}
        module = timm.create_model("test_vit", **sizes)
        timm.models.save_for_hf(module, tmp_path, model_args=sizes, safe_serialization=True)
    folder, head = (tmp_path, Head) if name == "timm" else (request.getfixturevalue(name), TextHead)
    network = network_of(folder, model, head)
    mix = NumericalCheck(model, network).mixes[1]
    found = network.head.outputs(*Int8Runner(network, 1).run(PIXELS, [mix] * len(PIXELS)))
    expected = ReferenceRunner(network).run(mix, PIXELS.numpy())
    assert len(found) == len(expected) == 2 + len(head.score_names)
    assert all(gap(f, torch.tensor(e)) < 0.03 for f, e in zip(found, expected, strict=True))


@pytest.fixture
def choose(model, monkeypatch):
    """The choice for a network that counts as large, where int8 takes a share of the usual time."""
    exact = backend_for(model, backend="torch", precision="float32")
    monkeypatch.setattr(autotune, "_TINY_PARAMETERS", 0)

    def chosen(share=0.5, network=model.network, decided=None, against="float32", **settings):
        usual = replace(exact, path=autotune.ExecutionPath("torch", against))
        monkeypatch.setattr(int8_choice, "best_seconds", lambda _: [share, 1])
        parts = Settings(**settings), Lanes.of(network.device), NumericalCheck(model, network)
        return int8_choice.choose_int8(replace(model, adapters={}), network, *parts, usual, decided)

    return chosen


def test_auto_takes_it_from_float32_only_where_it_is_clearly_quicker(choose):
    assert choose(0.5).use == "where_as_good"
    assert choose(0.95).use == "where_labelled"
    assert choose(2, precision="int8").use == "always"
    assert choose(2, decided="where_as_good").runner is not None
    assert choose(backend="torch").trial is choose(precision="float32").trial is None


def test_auto_takes_it_from_bfloat16_unless_it_is_clearly_slower(choose):
    assert choose(1.05, against="bfloat16").use == "where_as_good"
    assert choose(1.15, against="bfloat16").use == "where_labelled"


def test_a_broken_graph_is_dropped_with_a_warning(choose, monkeypatch, caplog):
    quantise = int8_export.quantise
    monkeypatch.setattr(int8_export, "quantise", lambda weight: quantise(-50 * weight))
    assert choose().use == "never"
    assert "int8 is not used: its features are" in caplog.text
    with pytest.raises(InvalidInput, match="int8 cannot be used: its features are"):
        choose(precision="int8")


def test_where_it_cannot_run_asking_for_it_names_the_cause(choose, convnet, model):
    assert "convolutions" in choose(network=network_of(convnet, model)).trial
    with pytest.raises(InvalidInput, match="convolutions"):
        choose(network=network_of(convnet, model), precision="int8")
    with pytest.raises(InvalidInput, match="Drop --backend torch"):
        choose(precision="int8", backend="torch")
