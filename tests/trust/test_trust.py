import contextlib
import copy
import threading
from functools import partial

import numpy as np
import pytest
import torch

from tests.support import pictures
from tests.support.engines import engine_for, mix_at, scheduler_for, submit
from trustlora.decision.trust import TRUST, TrustSettings
from trustlora.engine.reference import ReferenceRunner
from trustlora.lora.adapter import tensors_digest
from trustlora.model.backbone import Backbone
from trustlora.model.folder import load_model
from trustlora.model.heads import Head
from trustlora.model.network import Network
from trustlora.model.source import local_source
from trustlora.monitoring.metrics import Metrics
from trustlora.trust import executor
from trustlora.trust.algorithm import trust_scores
from trustlora.trust.executor import run_trust

RANDOM = np.random.default_rng(0)
PICTURES = [pictures.known(label, RANDOM) for label in [*pictures.COLOURS] * 3]
PICTURES += [pictures.unknown(RANDOM) for _ in range(3)]
PIXELS = np.stack([np.asarray(picture.resize((28, 28))) for picture in PICTURES])


def plain_trust(network, pixels, settings):
    """The paper's formula on one image, with Adam written out."""
    image = network.normalise(pixels[None])
    start = network.backbone(image)
    label = network.head(start).argmax()
    change, mean, square = (torch.zeros_like(image) for _ in range(3))
    best, idle = np.inf, 0
    for step in range(settings.most_steps + 1):
        change.requires_grad_(True)
        features = network.backbone(image + change)
        log_p = (network.head(features).double() / settings.temperature).log_softmax(1)
        objective = -log_p[0, label] + settings.penalty * change.abs().sum()
        best, idle = (objective.item(), 0) if objective < 0.99 * best else (best, idle + 1)
        if idle == settings.patience or step == settings.most_steps:
            a, b = (vector[0].detach().double() for vector in (start, features))
            return float(a @ b / a.norm() / b.norm()), step
        (gradient,) = torch.autograd.grad(objective, change)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        size = (square / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8
        change = change.detach() - settings.learning_rate * mean / (1 - 0.9 ** (step + 1)) / size


def assert_same(scores, expected):
    """By the distance from 1, where all the information is."""
    np.testing.assert_allclose(1 - np.array(scores), 1 - np.array(expected), rtol=0.02, atol=1e-9)


@pytest.fixture
def backend(model):
    return ReferenceRunner(model.network)


@pytest.mark.parametrize("size", [1, 5, 12])
def test_a_score_matches_the_plain_one_under_its_own_mix_whatever_its_batch(model, backend, size):
    merged = copy.deepcopy(model.network)
    merged.absorb(model.adapters["semantic"])
    expected, expected_steps = zip(*(plain_trust(merged, p, TRUST) for p in PIXELS), strict=True)
    parts = [run_trust(backend, mix_at(model, 1), PIXELS[i : i + size]) for i in range(0, 12, size)]
    scores, steps = map(np.concatenate, zip(*parts, strict=True))
    assert_same(scores, expected)
    assert steps.tolist() == list(expected_steps)
    assert min(steps) < max(steps)
    assert not np.allclose(
        1 - scores, 1 - run_trust(backend, mix_at(model, 0), PIXELS)[0], rtol=0.02
    )


def test_it_matches_on_either_backbone_with_other_settings(any_backbone):
    torch.manual_seed(0)
    backbone, settings = Backbone(local_source(any_backbone)), TrustSettings(5, 1e-5, 0.01, 6)
    preprocessing = backbone.reference_preprocessing().at_size(28)
    head = Head(backbone(torch.zeros(1, 3, 28, 28)).shape[1], 3)
    network = Network(backbone, head, preprocessing)
    expected = [plain_trust(network, pixels, settings)[0] for pixels in PIXELS[:4]]
    assert_same(trust_scores(network, PIXELS[:4], settings)[0], expected)


def test_it_pauses_at_every_layer_both_ways_and_leaves_the_base_as_it_was(model, backend):
    digest, pauses = tensors_digest(model.network.state_dict()), []
    alone, _ = run_trust(backend, mix_at(model, 1), PIXELS[:3])
    scores, steps = run_trust(backend, mix_at(model, 1), PIXELS[:3], lambda: pauses.append(None))
    assert (scores == alone).all()
    assert len(pauses) == len(model.layers) * (2 * steps.max() + 1)
    assert tensors_digest(model.network.state_dict()) == digest


@contextlib.contextmanager
def running(model, lanes=1):
    """Functions that submit an ordinary job, and one for TRUST."""
    with scheduler_for(lanes) as scheduler:
        ordinary = engine_for(model, scheduler=scheduler)
        trust = executor.TrustExecutor(ReferenceRunner(model.network), scheduler, Metrics())
        yield partial(submit, scheduler, ordinary, "b"), partial(submit, scheduler, trust, "a")


@pytest.mark.parametrize("lanes", [1, 2])
def test_an_ordinary_request_does_not_wait_for_a_trust_batch(model, backend, monkeypatch, lanes):
    started, submitted, order = threading.Event(), threading.Event(), []

    def held_trust(*arguments):
        started.set()
        submitted.wait()
        return run_trust(*arguments)

    monkeypatch.setattr(executor, "run_trust", held_trust)
    with running(model, lanes) as (ordinary, trust):
        slow = trust(mix_at(model, 1), PIXELS[:1])
        started.wait()
        quick = ordinary(mix_at(model, 0), PIXELS[:1])
        for future in (slow, quick):
            future.add_done_callback(order.append)
        submitted.set()
    assert order == [quick, slow]
    assert_same(slow.result().arrays[0], run_trust(backend, mix_at(model, 1), PIXELS[:1])[0])


def test_trust_does_not_wait_for_a_request_that_was_cancelled(model, monkeypatch):
    def after_a_caller_left(*arguments):
        assert ordinary(mix_at(model, 0), PIXELS[:1]).cancel()
        return run_trust(*arguments)

    monkeypatch.setattr(executor, "run_trust", after_a_caller_left)
    with running(model) as (ordinary, trust):
        assert trust(mix_at(model, 1), PIXELS[:1]).result(60).complete_arrays()[1][0] > 0


@pytest.mark.parametrize("lanes", [1, 2])
def test_trust_ends_under_a_flood_that_never_does(model, lanes):
    with running(model, lanes) as (ordinary, trust):
        slow, floods = trust(mix_at(model, 1), PIXELS[:1]), 0
        while not slow.done():
            floods += ordinary(mix_at(model, 1), PIXELS).result().size
    assert floods > 0
    assert slow.result().complete_arrays()[1][0] > 0


def test_a_trust_batch_that_does_not_fit_is_run_in_halves(model, backend, monkeypatch):
    sizes = []

    def in_little_memory(reference, mix, pixels, pause):
        sizes.append(len(pixels))
        if len(pixels) > 2:
            raise torch.OutOfMemoryError
        return run_trust(reference, mix, pixels, pause)

    monkeypatch.setattr(executor, "run_trust", in_little_memory)
    with running(model) as (_, trust):
        scores, _ = trust(mix_at(model, 1), PIXELS[:8]).result().complete_arrays()
    assert sizes == [4, 2, 2, 2, 2]
    assert_same(scores, run_trust(backend, mix_at(model, 1), PIXELS[:8])[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_cuda_it_agrees_with_the_cpu_and_pauses_on_the_calling_thread(
    model, model_folder, backend
):
    on_gpu = ReferenceRunner(load_model(model_folder, torch.device("cuda")).network)
    threads, mix = set(), mix_at(model, 0.5)
    scores, _ = run_trust(on_gpu, mix, PIXELS, lambda: threads.add(threading.get_ident()))
    assert_same(scores, run_trust(backend, mix, PIXELS)[0])
    assert threads == {threading.get_ident()}
