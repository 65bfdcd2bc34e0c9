"""Two models with different labels and input sizes, on one scheduler and one cache."""

import asyncio
import shutil
from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch

from tests.support.engines import mix_at
from tests.support.pictures import samples
from tests.support.running import run_cli
from trustlora.app import build_service
from trustlora.engine.reference import ReferenceRunner
from trustlora.images.decode import decode
from trustlora.model.folder import load_model
from trustlora.registry.runtime import ModelRuntime
from trustlora.settings import Settings
from trustlora.store.copies import scratch_copy
from trustlora.tenants.plan import Planner
from trustlora.trust.executor import run_trust

IMAGES = samples(9)


@pytest.fixture(scope="module")
def other_model(small_dataset, convnet, tmp_path_factory):
    root = tmp_path_factory.mktemp("other")
    for colour, label in (("red", "stop"), ("green", "go")):
        shutil.copytree(small_dataset / "data" / colour, root / "data" / label)
    options = ("--backbone", convnet, "--image-size", 40, "--epochs", 1, "--alpha-step", 1)
    finished = run_cli("fit", root / "data", "--out", root / "model", *options)
    assert finished.code == 0, finished.err
    return load_model(root / "model", torch.device("cpu"))


@contextmanager
def both_loaded(model, other_model, **settings):
    settings = Settings(**settings)
    with scratch_copy(None) as database, build_service(settings, model, database) as service:
        shared = database, service.scheduler, settings, service.metrics
        with closing(ModelRuntime(other_model, *shared)) as other:
            yield service, (service.runtime, other)


def pixels_for(runtime, files):
    steps = runtime.preprocessing
    return steps.batch(steps.view(decode(file)) for file in files)


def cached(service, figure):
    return service.metrics.registry.get_sample_value(f"trustlora_cache_{figure}")


def test_interleaved_requests_get_their_own_models_answers(model, other_model):
    with both_loaded(model, other_model) as (service, runtimes):
        assert [own.labels for own in runtimes] == [["blue", "green", "red"], ["go", "stop"]]
        assert [own.preprocessing.input_size for own in runtimes] == [28, 40]
        random, requests = np.random.default_rng(0), []
        for number in range(40):
            runtime = runtimes[random.integers(2)]
            planner, alpha = Planner(runtime.model), float(random.choice([0, 0.5, 1]))
            policy = planner.defaults.model_copy(update={"alpha": alpha})
            plan = planner.plan(policy, runtime.adapters.active)
            requests.append((runtime, f"t{number % 3}", plan, IMAGES[: random.integers(1, 10)]))

        async def all_at_once():
            return await asyncio.gather(*(service.pipeline.classify(*own) for own in requests))

        for (runtime, _, plan, files), found in zip(
            requests, asyncio.run(all_at_once()), strict=True
        ):
            alone = ReferenceRunner(runtime.model.network).run(plan.mix, pixels_for(runtime, files))
            np.testing.assert_allclose(found.logits, alone[0], atol=1e-3)
            labels = [runtime.labels[number] for number in alone[0].argmax(axis=1)]
            assert [verdict.label for verdict in found.verdicts(top_k=1)] == labels
        batches = service.metrics.registry.get_sample_value("trustlora_batch_size_sum")
        assert batches == sum(len(files) for *_, files in requests)


def test_each_models_trust_runs_on_its_own_network(model, other_model):
    with both_loaded(model, other_model) as (_, runtimes):
        work = [(own, mix_at(own.model, 1), pixels_for(own, IMAGES[:2])) for own in runtimes]
        jobs = [own.submit("a", mix, pixels, trust=True) for own, mix, pixels in work]
        scores = [job.result().complete_arrays()[0] for job in jobs]
    for (own, mix, pixels), found in zip(work, scores, strict=True):
        expected, _ = run_trust(ReferenceRunner(own.model.network), mix, pixels)
        np.testing.assert_allclose(1 - found, 1 - expected, rtol=0.02, atol=1e-9)


def test_they_share_the_caches_budget_and_a_closed_one_leaves_it(model, other_model):
    with both_loaded(model, other_model) as (_, runtimes):
        sizes = [own.executor.network.base.flat.nbytes for own in runtimes]
    assert sizes[0] != sizes[1]
    with both_loaded(model, other_model, cache_bytes=sum(sizes)) as (service, runtimes):
        cache, (first, second) = service.scheduler.cache, runtimes

        def merge(runtime, alpha):
            cache.merge_now(runtime.executor.network, mix_at(runtime.model, alpha))
            return cached(service, "bytes"), cached(service, "evictions_total")

        assert merge(first, 0.1) == (sizes[0], 0)
        assert merge(second, 0.1) == (sum(sizes), 0)
        assert merge(first, 0.2) == (sum(sizes), 1)
        second.close()
        assert cached(service, "bytes") == sizes[0]
        assert first.runs_finitely(mix_at(model, 0.2))
