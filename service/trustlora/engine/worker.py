"""The one thread that owns the device."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.engine.queue import TURNS_BEFORE_BACKGROUND, FairQueue, Job
from trustlora.engine.torch_backend import TorchBackend
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.monitoring.metrics import Metrics

# A request waits for at most one layer of such a batch.
_TRUST_BATCH_SIZES = {"cpu": 8, "cuda": 16}


class Worker:
    def __init__(self, backend: TorchBackend, max_batch_size: int, metrics: Metrics) -> None:
        self.backend = backend
        self.trust_batch_size = min(_TRUST_BATCH_SIZES[backend.network.device.type], max_batch_size)
        self._max_batch_size = max_batch_size
        self._metrics = metrics
        self._queue = FairQueue()
        self._trust_queue = FairQueue()
        self._trust_runs_until = 0.0
        self._wake = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._work, name="trustlora-worker", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def submit(
        self, tenant: str | None, mix: Mix, images: Sequence[Pixels]
    ) -> list[Future[tuple[Floats, Floats]]]:
        """Each image's logits and features, to come. A cancelled one never reaches the device.

        Work for no tenant yields to theirs.
        """
        return self._put(self._queue, [Job(tenant, mix, pixels) for pixels in images])

    def submit_trust(
        self, tenant: str | None, mix: Mix, images: Sequence[Pixels]
    ) -> list[Future[tuple[float, int]]]:
        """Each image's TRUST score and steps. This work yields to every tenant's ordinary one."""
        return self._put(self._trust_queue, [Job(tenant, mix, pixels) for pixels in images])

    def close(self) -> None:
        """Finish what is queued, then stop."""
        self._queue.close()
        self._trust_queue.close()
        self._is_closing = True
        self._wake.set()
        self._thread.join()

    def _put(self, queue: FairQueue, jobs: list[Job]) -> list[Future[Any]]:
        queue.put(jobs)
        self._wake.set()
        return [job.outputs for job in jobs]

    def _work(self) -> None:
        while True:
            self._wake.clear()
            is_last_look = self._is_closing
            if batch := self._queue.take(self._max_batch_size):
                _settle(batch, self._forward)
            if slow_batch := self._trust_queue.take(self.trust_batch_size):
                _settle(slow_batch, self._trust)
            if not (batch or slow_batch):
                if is_last_look:
                    return
                self._wake.wait()

    def _forward(self, mix: Mix, pixels: Pixels) -> Iterable[object]:
        self._metrics.batch_size.observe(len(pixels))
        with self._metrics.batch_seconds.time():
            return zip(*self.backend.run(mix, pixels), strict=True)

    def _trust(self, mix: Mix, pixels: Pixels) -> Iterable[object]:
        scores, steps = self.backend.trust(mix, pixels, self._give_way)
        self._metrics.trust_images.inc(len(steps))
        self._metrics.trust_steps.inc(int(steps.sum()))
        return zip(scores.tolist(), steps.tolist(), strict=True)

    def _give_way(self) -> None:
        """Under a flood TRUST keeps an eighth of the time, so that it still ends."""
        started = time.perf_counter()
        if started < self._trust_runs_until or not self._queue.has_tenants_waiting:
            return
        if batch := self._queue.take(self._max_batch_size):
            _settle(batch, self._forward)
        ended = time.perf_counter()
        self._trust_runs_until = ended + (ended - started) / TURNS_BEFORE_BACKGROUND


def _settle(batch: list[Job], run: Callable[[Mix, Pixels], Iterable[object]]) -> None:
    try:
        results = list(run(batch[0].mix, np.stack([job.pixels for job in batch])))
    except Exception as error:  # The callers get the error, and the worker goes on.
        for job in batch:
            job.outputs.set_exception(error)
        return
    for job, result in zip(batch, results, strict=True):
        job.outputs.set_result(result)
