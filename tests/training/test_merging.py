import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft.utils import merge_utils
from rich.progress import Progress
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax
from scipy.stats import entropy

from tests.support import backbones, pictures
from tests.support.running import run_cli, serving
from trustlora.engine.reference import ReferenceRunner
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.lora.peft_files import read_adapter
from trustlora.model.backbone import Backbone
from trustlora.model.heads import Head
from trustlora.model.network import Network
from trustlora.model.source import local_source
from trustlora.training.merging.merge import Merger
from trustlora.training.merging.one_adapter import ties, weighted_sum
from trustlora.training.merging.sourcejs import adapted_layers, mixing, source_loss

PIXELS = np.stack([np.asarray(pictures.noise(28, 28, seed)) for seed in range(3)])


@given(st.integers(0, 999), st.floats(0.1, 30))
def test_the_objectives_are_scipys(seed, sharpness):
    logits = sharpness * np.random.default_rng(seed).normal(size=(2, 5, 4))
    merged, expert = softmax(logits, axis=2)
    divergence = np.mean(jensenshannon(merged, expert, axis=1) ** 2)
    assert source_loss("sourcejs", *torch.tensor(logits)) == pytest.approx(divergence)
    assert source_loss("entropy", *torch.tensor(logits)) == pytest.approx(entropy(merged.T).mean())


@pytest.fixture(scope="module")
def subject(model, any_backbone, tmp_path_factory):
    """A network, and adapters of different ranks, one of them on only some layers."""
    backbone, folder, adapters = (
        Backbone(local_source(any_backbone)),
        tmp_path_factory.mktemp("a"),
        [],
    )
    for seed in range(3):
        backbones.peft_adapter(any_backbone, folder / str(seed), seed, r=2 + seed)
        factors = read_adapter(folder / str(seed), backbone.layers).factors
        adapters.append(Adapter(dict(list(factors.items())[:: 1 + (seed == 1)])))
    head = Head(backbone(torch.zeros(1, 3, 28, 28)).shape[1], 3)
    return Network(backbone, head, model.manifest.preprocessing), adapters


@pytest.mark.parametrize("per_layer", [False, True])
def test_what_is_learnt_on_is_what_the_merged_adapter_serves(subject, per_layer):
    network, adapters = subject
    layers = adapted_layers(adapters)
    g = torch.randn(len(layers) if per_layer else 1, 3, generator=torch.Generator().manual_seed(0))
    merged = weighted_sum(adapters, g)
    for name, row in zip(layers, g.expand(len(layers), 3), strict=True):
        pairs = zip(row, adapters, strict=True)
        dense = sum(c * own.factors[name].delta() for c, own in pairs if name in own.factors)
        torch.testing.assert_close(merged.factors[name].delta(), dense)
    with mixing(network, adapters, g):
        learnt_on, _ = network(PIXELS)
    served, _ = ReferenceRunner(network).run(Mix.of("", {"m": merged}, {"m": 1}), PIXELS)
    np.testing.assert_allclose(learnt_on, served, atol=1e-3, rtol=1e-3)


def test_ties_is_pefts(subject):
    _, adapters = subject
    for name, factors in ties(adapters).factors.items():
        deltas = [own.factors[name].delta() for own in adapters if name in own.factors]
        torch.testing.assert_close(
            factors.delta(), merge_utils.ties(deltas, torch.ones(len(deltas)), 0.2)
        )


def test_sourcejs_ends_nearer_its_experts_than_the_baselines(model, transformer, tmp_path):
    backbones.peft_adapter(transformer, tmp_path, strength=0.03)
    adapter = read_adapter(tmp_path, model.layers)
    random = np.random.default_rng(0)
    views = [np.asarray(pictures.known(label, random)) for label in list(pictures.COLOURS) * 5]
    opposite = weighted_sum([adapter], torch.tensor([[-1.0]]))
    sources = {"a": (adapter, views), "b": (adapter, views), "c": (opposite, views[:8])}
    merger = Merger(model.network, sources, Progress(disable=True))

    def divergence(method, per_layer=False):
        merged = merger.merge(method, per_layer=per_layer, steps=60, seed=0)
        return sum(own.divergence for own in merger.closeness(merged.adapter).values())

    assert divergence("sourcejs") < min(divergence("uniform"), divergence("entropy"))
    assert divergence("sourcejs", per_layer=True) < divergence("uniform")


@pytest.fixture(scope="module")
def sites(model_folder, tmp_path_factory):
    """Two cameras that shift the colours, each with its images and an adapter trained on them."""
    root, random = tmp_path_factory.mktemp("sites"), np.random.default_rng(5)
    for site, shift in (("north", (70, 0, -50)), ("south", (-50, 0, 70))):
        for number, label in enumerate(list(pictures.COLOURS) * 30):
            (folder := root / f"{site}-images" / label).mkdir(parents=True, exist_ok=True)
            pictures.tinted(pictures.known(label, random), shift).save(folder / f"{number}.png")
        more = "--data", root / f"{site}-images", "--out", root / site, "--epochs", 10
        finished = run_cli("adapt", model_folder, *more)
        assert finished.code == 0, finished.err
        assert f"/v1/adapters/{site}" in finished.err
    return root


def merge(model_folder, sites, *more, adapters=None):
    names = "north", "south"
    adapters = adapters or [sites / name for name in names]
    sources = [f"--source={a}={sites / n}-images" for a, n in zip(adapters, names, strict=True)]
    return run_cli("merge", model_folder, *sources, "--steps", 20, "--images", 16, *more)


def test_the_weights_and_the_merged_adapter_are_one_mix_over_http(model_folder, sites, tmp_path):
    as_weights = json.loads(merge(model_folder, sites).out)
    as_one = json.loads(merge(model_folder, sites, "--out", tmp_path / "both sites").out)
    assert as_one == {"weights": {"covariate": 0, "semantic": 0, "both-sites": 1}}
    assert as_weights["weights"]["north"] != 0.5
    with serving(model_folder, tmp_path / "state") as client:
        for name in ("north", "south"):
            client.upload(name, backbones.adapter_files(sites / name))
        client.upload("both-sites", backbones.adapter_files(tmp_path / "both sites"))
        uploaded = merge(
            model_folder, sites, "--state-dir", tmp_path / "state", adapters=["north", "south"]
        )
        assert json.loads(uploaded.out) == as_weights
        scores = []
        for policy in (as_weights, as_one, {"weights": {"covariate": 0, "semantic": 0}}):
            client.policy(**policy, threshold=0.5, score="msp")
            scores.append(client.scores(*pictures.samples(6)))
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert scores[0] != pytest.approx(scores[2], abs=1e-2)


@pytest.mark.parametrize(
    "more", [("--method", "ties"), ("--method", "uniform"), ("--method", "entropy", "--per-layer")]
)
def test_each_baselines_adapter_is_served(model_folder, sites, tmp_path, client, more):
    finished = merge(
        model_folder, sites, *more, "--out", tmp_path / "m", adapters=["semantic", sites / "south"]
    )
    assert finished.code == 0, finished.err
    client.upload("m", backbones.adapter_files(tmp_path / "m"))
    client.policy(**json.loads(finished.out), threshold=0.5)
    labels = [result["label"] for result in client.predict(*pictures.samples(30))["results"]]
    assert np.mean(labels == np.resize(list(pictures.COLOURS), 30)) > 0.7


def test_a_merge_that_cannot_work_says_why(model_folder, sites, convnet, tmp_path):
    backbones.peft_adapter(convnet, tmp_path / "foreign")
    for more, adapters, words in (
        (("--per-layer",), None, "Pass --out"),
        (("--method", "ties"), None, "Pass --out"),
        (("--method", "uniform", "--per-layer"), None, "learns nothing"),
        (("--out", sites / "north", "--overwrite"), None, "one of the adapters"),
        (("--out", model_folder / "adapters/semantic", "--overwrite"), None, "part of the model"),
        (("--out", sites), None, "not empty"),
        (("--source", "north"), None, "ADAPTER=DIR"),
        ((), ["semantic", "semantic"], "twice"),
        ((), ["semantic", "north"], "--state-dir"),
        ((), ["semantic", tmp_path / "foreign"], "foreign does not fit"),
    ):
        finished = merge(model_folder, sites, *more, adapters=adapters)
        assert (finished.code, finished.out) == (1, "")
        assert words in finished.err
    assert "two adapters" in run_cli("merge", model_folder, f"--source=semantic={sites}").err
