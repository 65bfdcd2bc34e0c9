"""The scheduler: the threads that own the device, and take turns between every model's jobs."""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import NamedTuple

from trustlora.engine.cache import WeightCache
from trustlora.engine.cpu import use_threads
from trustlora.engine.faults import is_fatal
from trustlora.engine.jobs import Batch, FairQueue, Job, Results
from trustlora.engine.lanes import Lanes
from trustlora.engine.watchdog import Watchdog
from trustlora.errors import Unavailable
from trustlora.monitoring.metrics import Metrics
from trustlora.settings import Settings

_MOST_FOR_A_QUIET_TENANT = 4

_log = logging.getLogger(__name__)


class _InFlight(NamedTuple):
    batch: Batch
    wait: Callable[[], Results]
    begun: float


class Scheduler:
    """Forms batches from the waiting jobs, and runs each on its executor.

    Ordinary jobs come first. In the time left over, the first lane runs preemptible jobs (TRUST's),
    and every lane merges weights for the cache. All loaded models share one scheduler.
    """

    def __init__(self, lanes: Lanes, settings: Settings, metrics: Metrics) -> None:
        self.lanes = lanes
        self.cache = WeightCache(settings.cache_bytes, metrics)
        self._settings = settings
        self._metrics = metrics
        self._queue = FairQueue(settings.batches_before_background)
        self._preemptible = FairQueue(settings.batches_before_background)
        self._preempt_from = 0.0
        self._changed = threading.Condition(lock := threading.RLock())
        self._flooded = threading.Condition(lock)
        """For the express lane, which would otherwise be woken in vain twice for every batch."""
        self._changes = 0
        self._busy: dict[int, Batch] = {}
        """By lane."""
        self._has_all_cores: int | None = None
        self._is_closing = False
        self._opened = ExitStack()
        self._watchdog = Watchdog(settings.worker_timeout, [self._queue, self._preemptible])
        self._opened.enter_context(self._watchdog.loop)
        metrics.worker_up.set_function(lambda: self.problem is None)
        self._threads = [
            threading.Thread(target=self._work, args=[lane], name="trustlora-lane", daemon=True)
            for lane in range(lanes.count_with_express)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def problem(self) -> str | None:
        """Why nothing can be answered. A long queue is no such thing."""
        return self._watchdog.problem

    def submit(self, job: Job) -> Future[Results]:
        if problem := self.problem:
            raise Unavailable(problem)
        (self._preemptible if job.executor.is_preemptible else self._queue).put(job)
        self._notify()
        return job.future

    def step(self, lane: int) -> bool:
        """Serves a batch: schedule, run, postprocess. False if none was waiting.

        Where launches overlap it serves several, each launched while the one before it runs.
        """
        previous = None
        for _ in range(self._settings.overlapped_batches if self.lanes.overlaps else 1):
            if not (batch := self._schedule(lane)):
                break
            current = self._run(batch, lane)
            if previous:
                self._postprocess(previous)
            previous = current
        if previous:
            self._postprocess(previous)
            self._release(lane)
        return previous is not None

    def _schedule(self, lane: int) -> Batch | None:
        """Takes this lane's share of the waiting images, and with it its share of the cores."""
        with self._changed:
            if self._has_all_cores not in (None, lane) or not self._queue:
                return None
            share = math.ceil(len(self._queue) / max(self.lanes.count - len(self._busy), 1))
            if not (batch := self._queue.take(max(share, 1), mixed=True)):
                self._notify()  # All were cancelled, and a preempted batch may wait for them.
                return None
            # A lone image cannot be shared between lanes, so its lane takes every core.
            if is_lone := len(batch.images) == 1 and not (self._busy or self._queue):
                self._has_all_cores = lane
            self._busy[lane] = batch
            self._wake_express()
        use_threads(self.lanes.threads if is_lone else self.lanes.threads_each)
        return batch

    def _run(self, batch: Batch, lane: int) -> _InFlight:
        self._watchdog.begin(batch)
        begun = time.perf_counter()
        return _InFlight(batch, batch.executor.launch(batch.mixes, batch.images, lane), begun)

    def _postprocess(self, running: _InFlight) -> None:
        """Waits for a batch, and gives each job its rows."""
        batch, results = running.batch, running.wait()
        if fatal := next(filter(is_fatal, results.errors.values()), None):
            _log.error("The device has failed: %s", fatal)
            return self._watchdog.died("the device has failed")
        if not batch.executor.is_preemptible:
            self._metrics.batch_size.observe(results.size)
            self._metrics.batch_seconds.observe(time.perf_counter() - running.begun)
        batch.deliver(results)
        self._watchdog.end(batch)

    def preempt(self) -> None:
        """Serves tenants' ordinary jobs. A preemptible executor calls this between its layers.

        Under a flood the preempted batch keeps `trust_share` of the time, so that it still ends.
        """
        self._watchdog.beat()
        begun, seen, share = time.perf_counter(), self._changes, self._settings.trust_share
        with self._changed:
            is_serving = any(b.parts[0][0].tenant is not None for b in self._busy.values())
            is_needed = is_serving or self._queue.has_tenants_waiting
        if is_needed and begun >= self._preempt_from:
            if not self.step(0):
                self._sleep(seen)
            ended = time.perf_counter()
            self._preempt_from = ended + (ended - begun) * share / (1 - share)
        use_threads(self.lanes.threads_each if self._busy else self.lanes.threads)

    def close(self) -> None:
        """Finishes what is queued, and stops."""
        self._queue.close()
        self._preemptible.close()
        self._is_closing = True
        self._notify()
        for thread in self._threads:
            while thread.is_alive() and not self.problem:
                thread.join(0.1)
        self._opened.close()
        self._watchdog.died("the service is shutting down")

    def _work(self, lane: int) -> None:
        work_once = self._work_once if lane < self.lanes.count else self._serve_quiet_tenant
        try:
            while True:
                self._watchdog.beat()
                seen, is_last_look = self._changes, self._is_closing
                if not work_once(lane):
                    if is_last_look:
                        return
                    self._sleep(seen, is_express=lane >= self.lanes.count)
        except BaseException:
            _log.exception("The worker has died.")
            self._watchdog.died("its log has the cause")

    def _work_once(self, lane: int) -> bool:
        has_worked = self.step(lane)
        if lane == 0 and (batch := self._preemptible.take()):
            self._postprocess(self._run(batch, lane))
            has_worked = True
        use_threads(self.lanes.threads_each)
        if self._is_closing:
            return has_worked
        return self.cache.make_one_constant() or self.cache.merge_a_slice() or has_worked

    def _serve_quiet_tenant(self, lane: int) -> bool:
        """The express lane's work."""
        if batch := self._queue.take_quiet(_MOST_FOR_A_QUIET_TENANT, self._flood()):
            use_threads(self.lanes.threads_each)
            self._postprocess(self._run(batch, lane))
        return bool(batch)

    def _flood(self) -> int:
        """Enough images to fill every other lane again. There is no flood while none is busy."""
        if not (busy := self._busy.copy()):
            return sys.maxsize
        full = max(batch.executor.batch_size for batch in busy.values())
        return max(self.lanes.count * full, 2 * _MOST_FOR_A_QUIET_TENANT)

    def _release(self, lane: int) -> None:
        with self._changed:
            del self._busy[lane]
            if self._has_all_cores == lane:
                self._has_all_cores = None
            self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changes += 1
            self._changed.notify_all()
            self._wake_express()

    def _wake_express(self) -> None:
        queue = self._queue
        if self._is_closing or (queue.tenants_waiting > 1 and len(queue) > self._flood()):
            self._flooded.notify()

    def _sleep(self, seen: int, *, is_express: bool = False) -> None:
        """Waits for a change, unless there has been one since `seen` was read."""
        with self._watchdog.resting(), self._changed:
            if self._changes == seen:
                (self._flooded if is_express else self._changed).wait()
