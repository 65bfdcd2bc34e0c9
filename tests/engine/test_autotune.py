import itertools
import re
from unittest import mock

import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import backend_for
from tests.support.running import run_cli
from trustlora.engine import autotune
from trustlora.engine.backends import onnx_export, onnx_sessions
from trustlora.engine.backends.eager import EagerRunner, warmed_sizes
from trustlora.engine.backends.onnx import OnnxRunner
from trustlora.engine.cost_model import CostModel, PassCost
from trustlora.engine.fast_network import FastNetwork
from trustlora.errors import InvalidInput

CUDA = torch.device("cuda")


def chosen(model, **settings):
    setup = backend_for(model, **settings)
    return setup.path.backend, setup.path.precision


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ([1, 0.95, 0.95], ("torch", "float32")),
        ([1, 0.5, 0.7], ("onnx", "float32")),
        ([1, 0.7, 0.5], ("torch", "bfloat16")),
    ],
)
def test_auto_takes_the_one_that_measures_clearly_quicker(model, monkeypatch, times, winner):
    monkeypatch.setattr(autotune, "_TINY_PARAMETERS", 0)
    monkeypatch.setattr(autotune.cpu, "has_bfloat16", lambda: True)
    monkeypatch.setattr(autotune, "best_seconds", mock.Mock(side_effect=[times, [1, 2, 2, 3]]))
    assert chosen(model, device="cpu") == winner


def test_a_path_that_ignores_the_adapters_is_never_used(model, monkeypatch):
    merged = EagerRunner.merged
    monkeypatch.setattr(
        EagerRunner, "per_row", lambda own, pixels, *_: merged(own, pixels, own.network.base)
    )
    assert backend_for(model).costs.per_row is None
    monkeypatch.setattr(EagerRunner, "merged", EagerRunner.per_row)
    with pytest.raises(InvalidInput, match="off those of float32"):
        chosen(model)
    monkeypatch.setattr(autotune, "_TINY_PARAMETERS", 0)
    assert chosen(model, precision="float32") == ("onnx", "float32")


def test_a_path_that_keeps_the_adapters_from_before_a_swap_is_dropped(model, monkeypatch, caplog):
    real, banks = EagerRunner.per_row, []

    def stale(runner, pixels, bank, rows):
        banks.append(bank)
        return real(runner, pixels, banks[0], rows)

    monkeypatch.setattr(EagerRunner, "per_row", stale)
    assert backend_for(model).costs.per_row is None
    assert len(banks) == 2
    assert "Mixes will always be merged" in caplog.text


def test_check_on_a_device_tests_and_times_each_path(model_folder, monkeypatch):
    monkeypatch.setattr(autotune, "_TINY_PARAMETERS", 0)
    monkeypatch.setattr(autotune, "OnnxRunner", mock.Mock(side_effect=RuntimeError("No kernel.")))
    monkeypatch.setenv("TRUSTLORA_PRECISION", "float32")
    monkeypatch.setenv("TRUSTLORA_DECODER", "device")
    finished = run_cli("check", model_folder, "--device", "cpu")
    assert finished.code == 0, finished.err
    assert re.sub(r"[\d.]+ ms", "T ms", finished.out).splitlines()[-6:] == [
        "Paths on the CPU, each tested against float32:",
        "  torch in float32: agrees, T ms an image",
        "  onnx in float32: dropped: No kernel.",
        "  A batch of several mixes, and a hot swap: agrees, T ms an image",
        "  JPEGs on the device: agrees, T ms an image",
        "Serving uses torch in float32, the only one, and the device decoder.",
    ]
    assert "Paths on" not in run_cli("check", model_folder).out


@pytest.mark.parametrize(
    ("settings", "wheels", "words"),
    [
        ({"precision": "float16"}, ["onnxruntime"], "is for CUDA"),
        ({"backend": "onnx", "precision": "bfloat16"}, ["onnxruntime"], "--backend torch"),
        ({"backend": "onnx"}, [], "`cpu` extra"),
        ({}, ["onnxruntime", "onnxruntime-gpu"], "both installed"),
    ],
)
def test_what_cannot_run_is_refused_with_the_cause(model, monkeypatch, settings, wheels, words):
    for module in (autotune, onnx_sessions):
        monkeypatch.setattr(module, "installed_wheels", lambda: wheels)
    with pytest.raises(InvalidInput, match=words):
        chosen(model, **settings)
    assert chosen(model, backend="torch") == ("torch", "float32")


def test_on_cuda_the_cpu_wheel_and_another_cuda_major_are_refused(monkeypatch):
    monkeypatch.setattr(onnx_sessions, "installed_wheels", lambda: ["onnxruntime"])
    assert "`gpu` extra" in onnx_sessions.why_unusable(CUDA)
    monkeypatch.setattr(onnx_sessions, "installed_wheels", lambda: ["onnxruntime-gpu"])
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0", raising=False)
    assert "CUDA 13.0, and torch for 12.8" in onnx_sessions.why_unusable(CUDA)
    monkeypatch.setattr(onnxruntime, "cuda_version", "12.2")
    assert onnx_sessions.why_unusable(CUDA) is None


def test_auto_says_why_it_passes_over_an_installed_onnx_runtime(model, monkeypatch, caplog):
    monkeypatch.setattr(autotune, "_TINY_PARAMETERS", 0)
    monkeypatch.setattr(autotune, "why_unusable", lambda _: "It is for CUDA 12.")
    assert chosen(model, precision="float32") == ("torch", "float32")
    assert caplog.messages == ["onnx is not used: It is for CUDA 12."]


@pytest.fixture
def network(model):
    return FastNetwork(model.network, torch.float32, torch.contiguous_format)


@pytest.mark.skipif(
    "CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="has CUDA"
)
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_would_silently_run_on_the_cpu_is_refused(network):
    with pytest.raises(InvalidInput, match="would have run on the CPU"):
        onnx_sessions.open_session(onnx_export.export_merged(network), CUDA, 1)


def test_onnx_weights_are_required_inputs_and_only_warmed_sizes_reach_it(network, monkeypatch):
    for export, each in ((onnx_export.export_merged, 1), (onnx_export.export_per_row, 3)):
        session = onnx_sessions.open_session(export(network), torch.device("cpu"), 1)
        assert session.get_overridable_initializers() == []
        assert len(session.get_inputs()) == 1 + each * len(network.base.views)
    runner = OnnxRunner(network, 1, warmed_sizes(10))
    monkeypatch.setattr(runner._merged, "run", spy := mock.Mock(wraps=runner._merged.run))
    for count in range(1, 11):
        pixels = torch.zeros(count, 28, 28, 3, dtype=torch.uint8)
        assert len(runner.merged(pixels, network.base)[0]) == count
    assert {len(call.args[0]) for call in spy.call_args_list} == {1, 2, 4, 8, 10}


seconds = st.floats(0.01, 10)


@given(
    seconds, seconds, seconds, seconds, st.lists(st.integers(1, 20), max_size=6), st.integers(0, 3)
)
def test_the_route_is_the_cheapest_of_all(fixed, per_image, row_fixed, row_image, counts, others):
    costs, sizes = (
        CostModel(PassCost(fixed, per_image), PassCost(row_fixed, row_image)),
        dict(enumerate(counts)),
    )

    def total(merged):
        rest = others + sum(n for mix, n in sizes.items() if mix not in merged)
        return sum(costs.merged.of(sizes[mix]) for mix in merged) + costs.per_row.of(rest)

    every = (each for n in range(len(sizes) + 1) for each in itertools.combinations(sizes, n))
    assert total(costs.better_merged(sizes, others)) == pytest.approx(min(map(total, every)))
