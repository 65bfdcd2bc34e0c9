"""Every fast path against the float32 reference, which has its own tests against PEFT."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import pictures
from tests.support.engines import (
    PIXELS,
    assert_close,
    engine_for,
    expected_of,
    logits_of,
    mix_at,
    replaying,
)
from trustlora.engine.cpu import CpuKernels
from trustlora.errors import InvalidImage
from trustlora.lora.adapter import Adapter, Factors, tensors_digest
from trustlora.lora.mix import Mix
from trustlora.model.folder import load_model
from trustlora.model.network import pick_device
from trustlora.monitoring.metrics import Metrics

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
PATHS = {
    "torch": ({}, 1e-4),
    "graphs": ({"record": replaying}, 1e-4),
    "onnx": ({"backend": "onnx"}, 1e-4),
    "bfloat16": ({"precision": "bfloat16"}, 0.08),
}


@pytest.mark.parametrize("way", ["merged", "per_row"])
@pytest.mark.parametrize("path", PATHS)
def test_each_image_gets_its_own_mixs_answer_in_any_order(subject, path, way):
    (model, mixes), (options, share), metrics = subject, PATHS[path], Metrics()
    digest, expected = tensors_digest(model.network.state_dict()), expected_of(model, mixes, PIXELS)
    assert np.abs(expected - expected_of(model, mixes[::-1], PIXELS)).max() > 1e-3
    engine = engine_for(model, way, metrics=metrics, **options)
    for rows in ([0, 1, 2, 3, 4, 5, 6], [0], [1], [0], [5, 3], [6, 4, 1]):
        assert_close(
            logits_of(engine, [mixes[r] for r in rows], PIXELS[rows]), expected[rows], share
        )
    unmerged = metrics.registry.get_sample_value("trustlora_unmerged_images_total")
    assert (unmerged > 0) == (way == "per_row")
    assert tensors_digest(model.network.state_dict()) == digest


def test_batch_norms_are_folded_and_the_weights_are_channels_last(subject):
    network = engine_for(subject[0]).network
    assert not any(type(module) is torch.nn.BatchNorm2d for module in network.modules())
    kernels = [weight for weight in network.base.views.values() if weight.ndim == 4]
    assert kernels
    assert all(kernel.is_contiguous(memory_format=torch.channels_last) for kernel in kernels)


def test_graphs_see_only_warmed_sizes_and_a_hot_swap_records_nothing(model):
    recorded = []

    def record(run):
        recorded.append(len(run()[0]))
        return replaying(run)

    engine = engine_for(model, "per_row", record=record)
    doubled = {n: Factors(f.a, 2 * f.b) for n, f in model.adapters["semantic"].factors.items()}
    swapped = replace(model, adapters=model.adapters | {"semantic": Adapter(doubled)})
    for owner in (model, swapped, model):
        for count in (3, 1, 7, 2):
            mixes = [mix_at(owner, 0.1 + row / 10) for row in range(count)]
            assert_close(
                logits_of(engine, mixes, PIXELS[:count]),
                expected_of(model, mixes, PIXELS[:count]),
                1e-4,
            )
    assert recorded == [4, 1, 32]


def test_a_thousand_alpha_changes_leave_the_answers_as_they_were(model):
    engine, mixes = engine_for(model, "merged", precision="bfloat16"), [mix_at(model, 0.5)] * 7
    before = logits_of(engine, mixes, PIXELS)
    for alpha in np.random.default_rng(0).random(1000):
        engine.cache.merge_now(engine.network, mix_at(model, alpha))
    assert (logits_of(engine, mixes, PIXELS) == before).all()


def cache_figures(metrics):
    names = ("hits_total", "misses_total", "evictions_total", "mixes")
    return [metrics.registry.get_sample_value(f"trustlora_cache_{name}") for name in names]


def test_the_least_recently_used_mix_goes_first(model):
    engine = engine_for(model, "merged", metrics=(metrics := Metrics()))
    for alpha in (0.1, 0.2, 0.1, 0.3, 0.1, 0.2):
        logits_of(engine, [mix_at(model, alpha)], PIXELS[:1])
    assert cache_figures(metrics) == [2, 4, 2, 2]


def test_a_large_cold_mix_runs_unmerged_until_slices_have_merged_it_and_evicts_no_busy_one(
    model, monkeypatch
):
    monkeypatch.setattr("trustlora.engine.executor._QUICK_TO_MERGE_BYTES", 0)
    monkeypatch.setattr("trustlora.engine.cache._SLICE_SECONDS", 0)
    engine = engine_for(model, metrics=(metrics := Metrics()))
    slices = []
    for alpha in (0.1, 0.2, 0.3, 0.1):
        mixes = [mix_at(model, alpha)] * 7
        assert_close(logits_of(engine, mixes, PIXELS), expected_of(model, mixes, PIXELS), 1e-4)
        slices.append(len(list(iter(engine.cache.merge_a_slice, False))))
    assert slices == [len(model.layers) + 1] * 2 + [0, 0]
    assert cache_figures(metrics) == [1, 3, 0, 2]


def test_one_mixs_overflow_or_failure_is_not_its_batch_mates(model):
    huge = {
        n: Factors(f.a * 1e38, f.b * 1e38) for n, f in model.adapters["semantic"].factors.items()
    }
    mixes = [
        mix_at(model, 0.5),
        Mix.of("", {"huge": Adapter(huge)}, {"huge": 1}),
        mix_at(model, 0.2),
    ]
    engine = engine_for(model, "per_row")
    results = engine.launch(mixes, [PIXELS[0], PIXELS[1], PIXELS[2, 0]])()
    sound, overflown = results.arrays[0]
    assert list(results.errors) == [2]
    assert not np.isfinite(overflown).all()
    for logits in (sound, logits_of(engine, mixes[:2], PIXELS[:2])[0]):
        assert_close(logits, expected_of(model, mixes[:1], PIXELS[:1])[0], 1e-4)


def test_jpegs_for_the_device_share_a_batch_with_pixels_and_a_damaged_one_fails_alone(model):
    steps, mixes = model.manifest.preprocessing, [mix_at(model, 0.5)] * 3
    jpeg = pictures.encode(pictures.noise(90, 61), "JPEG")
    own = steps.enlarge(steps.view(Image.open(io.BytesIO(jpeg))))
    engine, expected = engine_for(model), expected_of(model, mixes, np.stack([own, PIXELS[0], own]))
    assert_close(logits_of(engine, mixes, [jpeg, PIXELS[0], jpeg]), expected, 0.03)
    results = engine.launch(mixes, [jpeg, jpeg[:100] + jpeg[-2:], jpeg])()
    assert isinstance(results.errors[1], InvalidImage)
    assert_close(results.arrays[0], expected[::2], 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_quicker_kernels_give_torchs_results(dtype):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(*s) for s in ((2, 9, 300), (400, 300), (400,)))
    q, k, v = torch.randn(3, 2, 4, 9, 16)
    functions = torch.nn.functional
    calls = [
        (functions.linear, (x, weight, bias), {}),
        (functions.linear, (x.transpose(0, 1), weight), {}),
    ]
    for more in (
        {},
        {"scale": 0.1, "dropout_p": 0.0},
        {"is_causal": True},
        {"attn_mask": torch.eye(9) > 0},
    ):
        calls.append((functions.scaled_dot_product_attention, (q, k + 3, v), more))
    for function, tensors, more in calls:
        with CpuKernels():
            ours = function(*(tensor.to(dtype) for tensor in tensors), **more)
        assert_close(ours.float().numpy(), function(*tensors, **more).numpy(), 0.02)


@CUDA
@pytest.mark.parametrize("way", ["merged", "per_row"])
@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("options", [{}, {"cuda_graphs": False}, {"backend": "onnx"}], ids=str)
def test_cuda_agrees_with_the_cpu_for_mixes_a_b_a(model, model_folder, way, precision, options):
    on_gpu = load_model(model_folder, pick_device("cuda"))
    engine = engine_for(on_gpu, way, precision=precision, **options)
    assert (type(engine.choice.runner).__name__ == "GraphRunner") == (not options)
    jpeg, steps = pictures.encode(pictures.noise(90, 61), "JPEG"), model.manifest.preprocessing
    pixels = np.stack([*PIXELS[:4], steps.enlarge(steps.view(Image.open(io.BytesIO(jpeg))))])
    batches = [[mix_at(model, alpha)] * 3 + [mix_at(model, 0.3)] * 2 for alpha in (0, 1, 0)]
    in_flight = [engine.launch(mixes, [*PIXELS[:4], jpeg]) for mixes in batches]
    for mixes, finish in zip(batches, in_flight, strict=True):
        assert_close(finish().complete_arrays()[0], expected_of(model, mixes, pixels), 0.05)
