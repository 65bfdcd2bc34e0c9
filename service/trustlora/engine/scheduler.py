"""The threads that own the device: one on CUDA, and on a CPU one for each share of the cores.

Two batches on a core each finish sooner than they would in turn on both, and neither stalls when
the decoder takes a core. A CPU's batch is long, so during a flood one more thread, the express
lane, serves quiet tenants at once.
"""

import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.engine.cpu import use_threads
from trustlora.engine.executor import NO_MEMORY, Executor
from trustlora.engine.faults import is_fatal, is_out_of_memory
from trustlora.engine.inputs import Image
from trustlora.engine.queue import TURNS_BEFORE_BACKGROUND, FairQueue, Job, settle
from trustlora.engine.reference import ReferenceRunner
from trustlora.engine.watchdog import Watchdog
from trustlora.errors import Unavailable
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.monitoring.metrics import Metrics

# A request waits for at most one layer of such a batch.
_TRUST_BATCH_SIZES = {"cpu": 4, "cuda": 16}
_MOST_FOR_A_QUIET_TENANT = 4

_log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        engine: Executor,
        reference: ReferenceRunner,
        metrics: Metrics,
        timeout: float = math.inf,
    ) -> None:
        self.engine = engine
        self.trust_batch_size = _TRUST_BATCH_SIZES[engine.device.type]
        self._setup = engine.setup
        self._reference = reference
        self._metrics = metrics
        self._queue = FairQueue()
        self._trust_queue = FairQueue()
        self._trust_runs_until = 0.0
        self._changed = threading.Condition()
        self._changes = 0
        self._busy: dict[int, bool] = {}
        """By lane: whether its batch is a tenant's."""
        self._has_all_cores: int | None = None
        self._is_closing = False
        self._watchdog = Watchdog(timeout, lambda: self._queue.drain() + self._trust_queue.drain())
        metrics.worker_up.set_function(lambda: self.problem is None)
        self._threads = [
            threading.Thread(target=self._live, args=[lane], name="trustlora-worker", daemon=True)
            for lane in range(self._setup.lanes + engine.has_express_lane)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def problem(self) -> str | None:
        """Why nothing can be answered. A long queue is no such thing."""
        return self._watchdog.problem

    def submit(
        self, tenant: str | None, mix: Mix, images: Sequence[Image]
    ) -> list[Future[tuple[Floats, ...]]]:
        """Each image's logits and features, to come. A cancelled one never reaches the device.

        Work for no tenant yields to theirs.
        """
        return self._put(self._queue, [Job(tenant, mix, image) for image in images])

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
        self._announce()
        for thread in self._threads:
            while thread.is_alive() and not self.problem:
                thread.join(0.1)
        self._watchdog.close()

    def _put(self, queue: FairQueue, jobs: list[Job]) -> list[Future[Any]]:
        if problem := self.problem:
            raise Unavailable(problem)
        queue.put(jobs)
        self._announce()
        return [job.outputs for job in jobs]

    def _announce(self) -> None:
        with self._changed:
            self._changes += 1
            self._changed.notify_all()

    def _live(self, lane: int) -> None:
        try:
            self._work(lane) if lane < self._setup.lanes else self._work_express(lane)
        except BaseException:
            _log.exception("The worker has died.")
            self._watchdog.died("its log has the cause")

    def _rest(self, seen: int) -> None:
        with self._watchdog.resting(), self._changed:
            if self._changes == seen:
                self._changed.wait()

    def _work_express(self, lane: int) -> None:
        flood = max(self._setup.lanes * self._setup.batch_size, 2 * _MOST_FOR_A_QUIET_TENANT)
        while True:
            seen = self._changes
            if self._is_closing:
                return
            if batch := self._queue.take_quiet(_MOST_FOR_A_QUIET_TENANT, flood):
                use_threads(self._setup.threads // self._setup.lanes)
                self._start(batch, lane)()
            else:
                self._rest(seen)

    def _work(self, lane: int) -> None:
        while True:
            self._watchdog.beat()
            seen, is_last_look = self._changes, self._is_closing
            served = self._serve(lane)
            if slow_batch := self._trust_queue.take(self.trust_batch_size) if lane == 0 else None:
                self._score_trust(slow_batch)
            merged = not is_last_look and self._merge_a_slice()
            if not (served or slow_batch or merged):
                if is_last_look:
                    return
                self._rest(seen)

    def _merge_a_slice(self) -> bool:
        try:
            use_threads(self._setup.threads // self._setup.lanes)
            return self.engine.cache.merge_a_slice()
        except Exception:  # Out of memory, most likely. The mix goes on running unmerged.
            _log.exception("A mix could not be merged.")
            return False

    def _serve(self, lane: int) -> bool:
        """On CUDA, each batch is decoded and launched while the one before it runs."""
        if not (finish := self._launch(lane)):
            return False
        try:
            for _ in range(TURNS_BEFORE_BACKGROUND if self.engine.overlaps else 0):
                if not (finish_next := self._launch(lane)):
                    break
                finish()
                finish = finish_next
            finish()
        finally:
            with self._changed:
                del self._busy[lane]
                if self._has_all_cores == lane:
                    self._has_all_cores = None
                self._announce()
        return True

    def _launch(self, lane: int) -> Callable[[], None] | None:
        setup = self._setup
        with self._changed:
            if self._has_all_cores not in (None, lane):
                return None
            waiting = len(self._queue)
            share = math.ceil(waiting / max(setup.lanes - len(self._busy), 1))
            most = min(max(share, 1), self.engine.batch_limit.size)
            if not (batch := self._queue.take(most, mixed=True)):
                if waiting:  # All were cancelled, and TRUST may be giving way to them.
                    self._announce()
                return None
            # A lone image cannot be shared between lanes, so its lane takes every core.
            if is_lone := len(batch) == 1 and not (self._busy or len(self._queue)):
                self._has_all_cores = lane
            self._busy[lane] = batch[0].tenant is not None
        use_threads(setup.threads if is_lone else setup.threads // setup.lanes)
        return self._start(batch, lane)

    def _start(self, batch: list[Job], lane: int) -> Callable[[], None]:
        self._watchdog.begin(batch)
        begun = time.perf_counter()
        wait = self.engine.launch([job.mix for job in batch], [job.image for job in batch], lane)

        def finish() -> None:
            results = wait()
            self._metrics.batch_size.observe(len(batch))
            self._metrics.batch_seconds.observe(time.perf_counter() - begun)
            self._settle(batch, results)

        return finish

    def _settle(self, batch: list[Job], results: Sequence[object]) -> None:
        if fatal := next(filter(is_fatal, results), None):
            _log.error("The device has failed: %s", fatal)
            return self._watchdog.died("the device has failed")
        self._watchdog.end(batch)
        settle(batch, results)

    def _score_trust(self, batch: list[Job]) -> None:
        self._watchdog.begin(batch)
        try:
            pixels = np.stack([np.asarray(job.image) for job in batch])
            scores, steps = self._reference.trust(batch[0].mix, pixels, self._give_way)
        except Exception as error:  # The callers get the error, and the worker goes on.
            if not is_out_of_memory(error):
                return self._settle(batch, [error] * len(batch))
            traceback.clear_frames(error.__traceback__)  # They hold the batch's tensors.
            self._metrics.out_of_memory.inc()
            if len(batch) == 1:
                return self._settle(batch, [Unavailable(NO_MEMORY)])
            self._score_trust(batch[: len(batch) // 2])
            return self._score_trust(batch[len(batch) // 2 :])
        self._metrics.trust_images.inc(len(steps))
        self._metrics.trust_steps.inc(int(steps.sum()))
        self._settle(batch, list(zip(scores.tolist(), steps.tolist(), strict=True)))

    def _give_way(self) -> None:
        """Under a flood TRUST keeps an eighth of the time, so that it still ends."""
        self._watchdog.beat()
        begun, seen = time.perf_counter(), self._changes
        with self._changed:
            is_needed = self._queue.has_tenants_waiting or any(self._busy.values())
        if is_needed and begun >= self._trust_runs_until:
            if not self._serve(0):
                self._rest(seen)
            ended = time.perf_counter()
            self._trust_runs_until = ended + (ended - begun) / TURNS_BEFORE_BACKGROUND
        use_threads(self._setup.threads // (self._setup.lanes if self._busy else 1))
