import contextlib
import threading

import numpy as np
import pytest
import torch

from trustlora.engine.torch_backend import TorchBackend
from trustlora.engine.worker import Worker
from trustlora.lora.adapter import tensors_digest
from trustlora.lora.mix import Mix, coefficients
from trustlora.model.folder import load_model
from trustlora.monitoring.metrics import Metrics

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 28, 28, 3), np.uint8)


def mix_at(model, alpha):
    return Mix.of(model.digest, model.adapters, coefficients(alpha))


@pytest.fixture
def metrics():
    return Metrics()


@pytest.fixture
def mix_bytes(model):
    return sum(pair.delta().nbytes for pair in model.adapters["semantic"].factors.values())


@pytest.fixture
def backend(model, metrics, mix_bytes):
    """With room for two mixes."""
    return TorchBackend(model.network, 2 * mix_bytes, metrics)


@pytest.fixture
def worker(backend, metrics):
    with contextlib.closing(Worker(backend, 8, metrics)) as worker:
        yield worker


def test_a_thousand_alpha_changes_leave_the_base_and_the_answers_as_they_were(model, backend):
    digest = tensors_digest(model.network.state_dict())
    before, _ = backend.run(mix_at(model, 0.5), PIXELS)
    for alpha in np.random.default_rng(0).random(1000):
        backend.run(mix_at(model, alpha), PIXELS[:1])
    assert tensors_digest(model.network.state_dict()) == digest
    assert (backend.run(mix_at(model, 0.5), PIXELS)[0] == before).all()


def test_the_least_recently_used_mix_goes_first(model, backend, metrics, mix_bytes):
    for alpha in (0.1, 0.2, 0.1, 0.3, 0.1, 0.2):
        backend.run(mix_at(model, alpha), PIXELS[:1])
    names = ("hits_total", "misses_total", "evictions_total", "mixes", "bytes")
    values = [metrics.registry.get_sample_value(f"trustlora_cache_{name}") for name in names]
    assert values == [2, 4, 2, 2, 2 * mix_bytes]


def test_ten_mixes_at_once_in_room_for_two_get_their_solo_answers(model, backend, worker):
    mixes = [mix_at(model, step / 10) for step in range(10)]
    solo = [backend.run(mix, PIXELS[:6])[0] for mix in mixes]
    assert np.abs(solo[0] - solo[1]).max() > 1e-3
    futures = {
        (m, i): worker.submit(f"tenant{m % 3}", mixes[m], [PIXELS[i]])[0]
        for i in range(6)
        for m in range(10)
    }
    for (m, i), future in futures.items():
        np.testing.assert_allclose(future.result()[0], solo[m][i], atol=1e-4)


def test_requests_that_arrive_while_the_device_is_busy_share_a_batch(model, worker, monkeypatch):
    busy, release, sizes, run = threading.Event(), threading.Event(), [], worker.backend.run

    def held_run(mix, pixels):
        sizes.append(len(pixels))
        busy.set()
        release.wait()
        return run(mix, pixels)

    monkeypatch.setattr(worker.backend, "run", held_run)
    worker.submit("a", mix_at(model, 0.5), PIXELS[:1])
    busy.wait()
    for image in PIXELS[:11]:
        worker.submit("a", mix_at(model, 0.5), [image])
    release.set()
    worker.close()
    assert sizes == [1, 8, 3]


def test_a_failed_batch_fails_only_its_own_jobs(model, worker):
    (broken,) = worker.submit("a", mix_at(model, 0.1), [np.zeros((3, 3), np.uint8)])
    (sound,) = worker.submit("b", mix_at(model, 0.2), PIXELS[:1])
    assert isinstance(broken.exception(), RuntimeError)
    assert np.isfinite(sound.result()[0]).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(model, model_folder, backend):
    on_gpu = TorchBackend(load_model(model_folder, torch.device("cuda")).network, 10**9, Metrics())
    for alpha in (0, 1, 0):
        mix = mix_at(model, alpha)
        np.testing.assert_allclose(
            on_gpu.run(mix, PIXELS)[0], backend.run(mix, PIXELS)[0], atol=1e-3
        )
