"""Engines whose choices do not depend on a clock."""

from dataclasses import replace

import numpy as np

from trustlora.engine.autotune import choose_backend
from trustlora.engine.backends.cuda_graphs import GraphRunner
from trustlora.engine.backends.eager import EagerRunner
from trustlora.engine.cost_model import CostModel, PassCost
from trustlora.engine.executor import Executor
from trustlora.lora.mix import Mix, coefficients
from trustlora.monitoring.metrics import Metrics
from trustlora.settings import Settings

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


def engine_for(model, way="either", *, room=2, lanes=1, metrics=None, record=None, **settings):
    setup = choose_backend(
        model, Settings(**{"backend": "torch", "precision": "float32"} | settings)
    )
    assert setup.costs.per_row is not None
    runner = _GraphsOnCpu(setup.runner.network, [1, 4, 32], record) if record else setup.runner
    setup = replace(
        setup, runner=runner, costs=COSTS[way], threads=lanes, lanes=lanes, batch_size=8
    )
    size = room * runner.network.base.flat.nbytes
    return Executor(setup, model.manifest.preprocessing, size, metrics or Metrics())


def logits_of(engine, mixes, images):
    return np.stack([outputs[0] for outputs in engine.launch(mixes, list(images))()])
