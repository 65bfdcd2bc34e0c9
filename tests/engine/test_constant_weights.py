"""Constant weights for a busy mix: their answers, their room in the cache, and their choice."""

from dataclasses import replace
from functools import cache as once
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import (
    PIXELS,
    assert_close,
    backend_for,
    engine_for,
    expected_of,
    logits_of,
    mix_at,
)
from tests.support.pictures import samples
from tests.support.running import eventually, run_cli, serving
from trustlora.engine import autotune, cache
from trustlora.engine.autotune import ConstantChoice
from trustlora.engine.backends.int8 import is_convolutional
from trustlora.engine.backends.onnx_constant import ConstantGraph
from trustlora.engine.backends.onnx_export import export_merged
from trustlora.engine.fast_network import FastNetwork
from trustlora.monitoring.metrics import Metrics


@pytest.fixture(autouse=True)
def busy_from_three_images(monkeypatch):
    monkeypatch.setattr(cache, "_BUSY_FROM_IMAGES", 3)


@once
def graph_of(network):
    fast = FastNetwork(network, torch.float32, torch.contiguous_format)
    return ConstantGraph(export_merged(fast), 1)


def engine_with_constants(model, way="merged", **options):
    engine = engine_for(model, way, device="cpu", **options)
    engine.choice = replace(engine.choice, constant=ConstantChoice(graph_of(model.network)))
    return engine


def make_busy(engine, mix):
    logits_of(engine, [mix] * 3, PIXELS[:3])
    assert engine.cache.make_one_constant()


def sample(metrics, name):
    return metrics.registry.get_sample_value(f"trustlora_{name}")


def test_busy_mixes_give_the_references_answers_beside_others(subject):
    (model, mixes), metrics = subject, Metrics()
    engine = engine_with_constants(model, "either", room=7, metrics=metrics)
    with mock.patch.object(type(engine.choice.costs), "better_merged", lambda _, sizes: set(sizes)):
        for mix in mixes[:3]:  # The third has no adapters, and so no merged weights.
            make_busy(engine, mix)
    assert sample(metrics, "constant_images_total") == 0
    assert_close(logits_of(engine, mixes, PIXELS), expected_of(model, mixes, PIXELS), 1e-4)
    assert sample(metrics, "constant_images_total") == 4
    assert sample(metrics, "unmerged_images_total") == 3
    assert sample(metrics, "cache_bytes") == 3 * engine.network.base.flat.nbytes


def test_a_session_keeps_nothing_of_the_weights_that_it_replaces(subject):
    network = FastNetwork(subject[0].network, torch.float32, torch.contiguous_format)
    weights, pixels = network.pack(network.base.views), torch.from_numpy(PIXELS)
    constant = graph_of(subject[0].network).filled(weights)
    weights.flat.fill_(torch.nan)
    expected = network(pixels, network.base.views, {})[0]
    assert_close(constant.run(pixels)[0].numpy(), expected.numpy(), 1e-4)


def test_a_mix_waits_until_it_is_busy_and_there_is_room(model, monkeypatch):
    engine = engine_with_constants(model, room=4)
    first, second = mix_at(model, 0.1), mix_at(model, 0.9)
    logits_of(engine, [first, first, second, second], PIXELS[:4])
    assert not engine.cache.make_one_constant()
    make_busy(engine, first)
    assert not engine.cache.is_constant(engine.network, first)
    monkeypatch.setattr(cache, "_KEPT_FOR_SECONDS", 0.5)
    with mock.patch.object(cache.time, "monotonic", return_value=cache.time.monotonic() + 1):
        make_busy(engine, first)
    assert engine.cache.is_constant(engine.network, first)
    assert engine.cache.get(engine.network, second) is None


def test_a_session_that_fails_to_open_leaves_the_mix_as_it_was(model, monkeypatch, caplog):
    engine, mixes = engine_with_constants(model, room=4), [mix_at(model, 0.5)]
    monkeypatch.setattr(ConstantGraph, "filled", mock.Mock(side_effect=MemoryError))
    make_busy(engine, mixes[0])
    assert "could not be made constant" in caplog.text
    assert_close(logits_of(engine, mixes, PIXELS[:1]), expected_of(model, mixes, PIXELS[:1]), 1e-4)


def test_answers_and_the_budget_hold_through_any_traffic(model, monkeypatch):
    monkeypatch.setattr(cache, "_KEPT_FOR_SECONDS", 0)
    metrics, mixes = Metrics(), [mix_at(model, alpha) for alpha in np.linspace(0, 1, 6)]
    engine = engine_with_constants(model, room=5, metrics=metrics)
    expected, size = expected_of(model, mixes, PIXELS[:6]), engine.network.base.flat.nbytes

    @settings(max_examples=15, deadline=None, derandomize=True)
    @given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=6), min_size=4, max_size=8))
    def check(batches):
        engine.cache.clear()
        for rows in batches:
            found = logits_of(engine, [mixes[row] for row in rows], PIXELS[rows])
            assert_close(found, expected[rows], 1e-4)
            engine.cache.make_one_constant()
            assert sample(metrics, "cache_bytes") == sample(metrics, "cache_mixes") * size
            assert sample(metrics, "cache_mixes") <= 5

    check()
    assert sample(metrics, "constant_images_total") > 0
    assert sample(metrics, "cache_evictions_total") > 0


def test_counts_outlast_the_release_of_other_networks(model):
    engine, mix = engine_with_constants(model, room=4), mix_at(model, 0.5)
    for _ in range(3):
        logits_of(engine, [mix], PIXELS[:1])
        engine.cache.clear(but=[engine.network])
    assert engine.cache.make_one_constant()
    assert engine.cache.is_constant(engine.network, mix)


def test_the_service_moves_a_busy_tenant_to_them_and_back_for_a_new_alpha(
    model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(autotune, "is_convolutional", lambda _: True)
    monkeypatch.setattr(autotune, "best_seconds", lambda passes: [1, 2, 3, 4][: len(passes)])
    counter, image = "constant_images_total", samples(1)

    def score():
        return client.scores(*image)[0]

    with serving(model_folder, tmp_path, backend="onnx", device="cpu") as client:
        first = score()
        eventually(
            lambda: (
                score() == pytest.approx(first, abs=1e-4)
                and sample(client.service.metrics, counter)
            )
        )
        assert score() == pytest.approx(first, abs=1e-4)
        client.policy("default", alpha=1)
        assert score() != pytest.approx(first, abs=1e-4)


@pytest.mark.parametrize(("seconds", "is_taken"), [(0.5, True), (0.95, False)])
def test_only_a_convolutional_network_takes_them_and_only_if_clearly_quicker(
    subject, monkeypatch, seconds, is_taken
):
    model = subject[0]
    monkeypatch.setattr(autotune, "best_seconds", lambda passes: [seconds, 1, 2, 3][: len(passes)])
    constant = backend_for(model, backend="onnx").constant
    if is_convolutional(model.network):
        assert (constant.graph is not None, constant.trial) == (is_taken, 1 / seconds)
    else:
        assert constant == ConstantChoice()
    assert backend_for(model, backend="torch").constant == ConstantChoice()


def test_check_shows_them_and_drops_those_that_ignore_the_mix(model_folder, monkeypatch):
    monkeypatch.setenv("TRUSTLORA_BACKEND", "onnx")
    monkeypatch.setattr(autotune, "is_convolutional", lambda _: True)
    monkeypatch.setattr(autotune, "best_seconds", lambda passes: [1, 2, 3, 4][: len(passes)])
    out = run_cli("check", model_folder, "--device", "cpu").out
    assert "for a busy mix: agrees, 2.00 times as fast as onnx in float32" in out
    assert "with constant weights in ONNX Runtime for busy mixes" in out
    with mock.patch.dict("os.environ", TRUSTLORA_CACHE_BYTES="1000"):
        out = run_cli("check", model_folder, "--device", "cpu").out
    assert "dropped: they need --cache-bytes of at least" in out
    real, first = ConstantGraph.filled, {}
    monkeypatch.setattr(
        ConstantGraph, "filled", lambda own, weights: real(own, first.setdefault(0, weights))
    )
    out = run_cli("check", model_folder, "--device", "cpu").out
    assert "for a busy mix: dropped: its features are" in out
    assert "busy mixes" not in out
