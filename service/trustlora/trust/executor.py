"""Runs TRUST's batches, which take many passes each, so that ordinary requests can cut in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from trustlora.decision.arrays import Floats, Integers
from trustlora.decision.trust import TRUST
from trustlora.engine.faults import RecoveringExecutor
from trustlora.engine.inputs import Image
from trustlora.engine.jobs import Results
from trustlora.engine.reference import ReferenceRunner
from trustlora.engine.scheduler import Scheduler
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.monitoring.metrics import Metrics
from trustlora.trust.algorithm import trust_scores

# A request waits for at most one layer of such a batch.
_BATCH_SIZES = {"cpu": 4, "cuda": 16}


class TrustExecutor(RecoveringExecutor):
    """One model's executor for TRUST. A batch has one mix, and gives scores (n,) and steps (n,).

    It runs on the scheduler's first lane, since on CUDA one thread must make every call, and lets
    the scheduler preempt it between any two layers.
    """

    is_preemptible = True

    def __init__(self, reference: ReferenceRunner, scheduler: Scheduler, metrics: Metrics) -> None:
        super().__init__(_BATCH_SIZES[reference.network.device.type], scheduler.cache, metrics)
        self._reference = reference
        self._preempt = scheduler.preempt

    def _launch(
        self, mixes: Sequence[Mix], images: Sequence[Image], lane: int
    ) -> Callable[[], Results]:
        scores, steps = run_trust(self._reference, mixes[0], np.array(images), self._preempt)
        self._metrics.trust_images.inc(len(steps))
        self._metrics.trust_steps.inc(int(steps.sum()))
        return lambda: Results(len(images), (scores, steps), {})


def run_trust(
    reference: ReferenceRunner, mix: Mix, pixels: Pixels, pause: Callable[[], None] = lambda: None
) -> tuple[Floats, Integers]:
    """TRUST scores (n,) and steps (n,) under a mix. `pause` is called between layers."""
    backbone = reference.network.backbone
    with (
        reference.under(mix, pause) as network,
        _pausing(map(backbone.layer, backbone.layers), pause),
    ):
        return trust_scores(network, pixels, TRUST)


@contextmanager
def _pausing(layers: Iterable[nn.Module], pause: Callable[[], None]) -> Iterator[None]:
    """Calls `pause` on this thread after each layer, in forward and backward passes."""

    def after_layer(_: nn.Module, __: object, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda _: pause())
        pause()

    with ExitStack() as stack:
        # On CUDA the backward pass, and so its hooks, would otherwise run on another thread.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(after_layer))
        yield
