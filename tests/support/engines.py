"""Engines whose choices do not depend on a clock."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from tests.support import pictures
from trustlora.engine.autotune import choose_backend
from trustlora.engine.backends.cuda_graphs import GraphRunner
from trustlora.engine.backends.eager import EagerRunner
from trustlora.engine.cache import WeightCache
from trustlora.engine.cost_model import CostModel, PassCost
from trustlora.engine.executor import Executor
from trustlora.engine.int8_choice import Int8Choice
from trustlora.engine.jobs import Job
from trustlora.engine.lanes import Lanes
from trustlora.engine.numerical_check import NumericalCheck
from trustlora.engine.reference import ReferenceRunner
from trustlora.engine.scheduler import Scheduler
from trustlora.engine.shared_backbone import SharedBackbone
from trustlora.lora.mix import Mix, coefficients
from trustlora.monitoring.metrics import Metrics
from trustlora.settings import Settings

PIXELS = np.stack([np.asarray(pictures.noise(28, 28, seed)) for seed in range(7)])
COSTS = {
    "merged": CostModel(PassCost(1, 1), None),
    "per_row": CostModel(PassCost(1, 1), PassCost(0, 0.5)),
    "either": CostModel(PassCost(1, 1), PassCost(1.2, 1.3)),
}


def mix_at(model, alpha):
    return Mix.of(model.digest, model.adapters, coefficients(alpha))


def replaying(run):
    """Like a CUDA graph, it reads only what the pass read, and returns the same tensors."""
    outputs = run()

    def replay():
        for fixed, fresh in zip(outputs, run(), strict=True):
            fixed.copy_(fresh)
        return outputs

    return replay


class _GraphsOnCpu(GraphRunner):
    def for_another_thread(self):
        """For the lane that only a CPU has."""
        return EagerRunner(self.network.twin())


def scheduler_for(lanes=1, *, overlaps=False, metrics=None, **settings):
    lanes = Lanes(lanes, lanes, overlaps)
    return closing(Scheduler(lanes, Settings(**settings), metrics or Metrics()))


def backend_for(model, **settings):
    network = model.network
    lanes, probe = Lanes.of(network.device), NumericalCheck(model, network)
    return choose_backend(model, network, Settings(**settings), lanes, probe)


def engine_for(
    model, way="either", *, room=2, scheduler=None, metrics=None, record=None, **settings
):
    """An executor. With no `scheduler` it has its own cache, with `room` for so many mixes."""
    defaults, metrics = {"backend": "torch", "precision": "float32"}, metrics or Metrics()
    choice = backend_for(model, **defaults | settings)
    assert choice.costs.per_row is not None
    runner = _GraphsOnCpu(choice.runner.network, [1, 4, 32], record) if record else choice.runner
    choice = replace(choice, runner=runner, costs=COSTS[way], batch_size=8)
    lanes = scheduler.lanes if scheduler else Lanes.of(model.network.device)
    size = room * runner.network.base.flat.nbytes
    cache = scheduler.cache if scheduler else WeightCache(size, metrics)
    backbone, head = SharedBackbone(model.network, choice, Int8Choice(), lanes), model.network.head
    return Executor(backbone, head, model.manifest.preprocessing, cache, metrics)


def submit(scheduler, executor, tenant, mix, images):
    return scheduler.submit(Job(executor, tenant, mix, images))


def logits_of(engine, mixes, images):
    return engine.launch(mixes, list(images))().complete_arrays()[0]


def expected_of(model, mixes, pixels):
    reference = ReferenceRunner(model.network)
    return np.concatenate(
        [reference.run(m, p[None])[0] for m, p in zip(mixes, pixels, strict=True)]
    )


def assert_close(logits, expected, share):
    assert np.abs(logits - expected).max() <= share * np.abs(expected).max()
