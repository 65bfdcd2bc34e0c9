"""The one thread that owns the device."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.engine.queue import FairQueue, Job
from trustlora.engine.torch_backend import TorchBackend
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.monitoring.metrics import Metrics


class Worker:
    def __init__(self, backend: TorchBackend, max_batch_size: int, metrics: Metrics) -> None:
        self.backend = backend
        self._max_batch_size = max_batch_size
        self._metrics = metrics
        self._queue = FairQueue()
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
        jobs = [Job(tenant, mix, pixels) for pixels in images]
        self._queue.put(jobs)
        return [job.outputs for job in jobs]

    def close(self) -> None:
        """Finish what is queued, then stop."""
        self._queue.close()
        self._thread.join()

    def _work(self) -> None:
        while batch := self._queue.take(self._max_batch_size):
            self._run(batch)

    def _run(self, batch: list[Job]) -> None:
        self._metrics.batch_size.observe(len(batch))
        try:
            with self._metrics.batch_seconds.time():
                outputs = self.backend.run(batch[0].mix, np.stack([job.pixels for job in batch]))
        except Exception as error:  # The callers get the error, and the worker goes on.
            for job in batch:
                job.outputs.set_exception(error)
            return
        for job, logits, features in zip(batch, *outputs, strict=True):
            job.outputs.set_result((logits, features))
