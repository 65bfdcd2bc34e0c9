"""Models with different labels, input sizes and task deltas, on one scheduler and one cache."""

import asyncio
from contextlib import contextmanager
from io import BytesIO

import numpy as np
import pytest

from tests.support.engines import mix_at
from tests.support.pictures import samples
from tests.support.versions import CPU, zipped
from trustlora.app import build_service
from trustlora.engine.reference import ReferenceRunner
from trustlora.images.decode import decode
from trustlora.model.folder import load_model
from trustlora.settings import Settings
from trustlora.store.copies import scratch_copy
from trustlora.tenants.impact import WriteContext
from trustlora.tenants.plan import Planner
from trustlora.trust.executor import run_trust

IMAGES = samples(9)


@pytest.fixture(scope="module")
def folders(model_folder, other_model, good_version):
    return {"default": model_folder, "other": other_model, "kin": good_version}


@pytest.fixture(scope="module")
def alone(folders):
    """Each model on a network of its own, with its task delta in the weights."""
    return {name: ReferenceRunner(load_model(own, CPU).network) for name, own in folders.items()}


@contextmanager
def all_loaded(folders, **settings):
    settings = Settings(model=folders["default"], **settings)
    with scratch_copy(None) as database, build_service(settings, database) as service:
        for name in ("other", "kin"):
            service.models.upload(name, BytesIO(zipped(folders[name])), WriteContext())
        yield service, [service.registry.runtime(name) for name in folders]


def pixels_for(runtime, files):
    steps = runtime.preprocessing
    return steps.batch(steps.view(decode(file)) for file in files)


def cached(service, figure):
    return service.metrics.registry.get_sample_value(f"trustlora_cache_{figure}")


def test_interleaved_requests_get_their_own_models_answers(folders, alone):
    with all_loaded(folders) as (service, runtimes):
        assert [own.labels for own in runtimes[:2]] == [["blue", "green", "red"], ["go", "stop"]]
        assert [own.preprocessing.input_size for own in runtimes] == [28, 40, 28]
        first, second, third = (own.engine.backbone for own in runtimes)
        assert first is third is not second
        before = service.metrics.registry.get_sample_value("trustlora_batch_size_sum")
        random, requests = np.random.default_rng(0), []
        for number in range(40):
            runtime = runtimes[random.integers(3)]
            planner, alpha = Planner(runtime.model), float(random.choice([0, 0.5, 1]))
            policy = planner.defaults.model_copy(update={"alpha": alpha})
            plan = planner.plan(policy, runtime.adapters.active)
            requests.append((runtime, f"t{number % 3}", plan, IMAGES[: random.integers(1, 10)]))

        async def all_at_once():
            return await asyncio.gather(*(service.pipeline.classify(*own) for own in requests))

        for (runtime, _, plan, files), found in zip(
            requests, asyncio.run(all_at_once()), strict=True
        ):
            logits = alone[runtime.version.model].run(plan.mix, pixels_for(runtime, files))[0]
            np.testing.assert_allclose(found.logits, logits, atol=1e-3)
            labels = [runtime.labels[number] for number in logits.argmax(axis=1)]
            assert [verdict.label for verdict in found.verdicts(top_k=1)] == labels
        batches = service.metrics.registry.get_sample_value("trustlora_batch_size_sum")
        assert batches - before == sum(len(files) for *_, files in requests)


def test_each_models_trust_runs_on_its_own_network(folders, alone):
    with all_loaded(folders) as (_, runtimes):
        work = [(own, mix_at(own.model, 1), pixels_for(own, IMAGES[:2])) for own in runtimes]
        jobs = [own.engine.submit("a", mix, pixels, trust=True) for own, mix, pixels in work]
        scores = [job.result().complete_arrays()[0] for job in jobs]
    for (own, mix, pixels), found in zip(work, scores, strict=True):
        expected, _ = run_trust(alone[own.version.model], mix, pixels)
        np.testing.assert_allclose(1 - found, 1 - expected, rtol=0.02, atol=1e-9)


def test_they_share_the_caches_budget(folders):
    with all_loaded(folders) as (_, runtimes):
        sizes = [own.engine.executor.network.base.flat.nbytes for own in runtimes[:2]]
    assert sizes[0] != sizes[1]
    with all_loaded(folders, cache_bytes=sum(sizes)) as (service, (first, second, _)):
        cache = service.scheduler.cache
        cache.clear()
        before = cached(service, "evictions_total")

        def merge(runtime, alpha):
            cache.merge_now(runtime.engine.executor.network, mix_at(runtime.model, alpha))
            return cached(service, "bytes"), cached(service, "evictions_total") - before

        assert merge(first, 0.1) == (sizes[0], 0)
        assert merge(second, 0.1) == (sum(sizes), 0)
        assert merge(first, 0.2) == (sum(sizes), 1)
