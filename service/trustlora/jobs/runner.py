"""Runs the jobs in the database, one at a time among all replicas."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trustlora.background import BackgroundLoop
from trustlora.errors import TrustLoraError, Unavailable
from trustlora.jobs.store import Job, JobStore
from trustlora.monitoring.metrics import Metrics

_LOOK_SECONDS = 0.5
# A replica whose job has not moved for so long is taken for dead.
_SILENT_SECONDS = 30
_BEAT_SECONDS = 5
_MOST_ATTEMPTS = 3

_log = logging.getLogger(__name__)


class Stopped(Exception):
    """The job was cancelled, or another replica took it, or this one is stopping."""


class Run:
    """One replica's attempt at a job. The work reports to it, and asks it whether to go on."""

    def __init__(self, job: Job, store: JobStore, replica: str) -> None:
        self.job = job
        self.stopping = threading.Event()
        self.shown: dict[str, Any] = {"progress": job.progress, "step": None}
        """What the next beat stores."""
        self._store = store
        self._own = {"replica": replica, "state": "running"}

    def report(self, progress: float, step: str) -> None:
        self.shown = {"progress": round(max(progress, self.shown["progress"]), 3), "step": step}
        if self.stopping.is_set():
            raise Stopped

    def save(self, **changes: Any) -> None:
        if not self._store.change(self.job.id, self._own, **changes):
            self.stopping.set()
            raise Stopped


class JobRunner:
    """Takes the oldest job, if none is running, and keeps the database told of it.

    A job whose replica stops is begun again, by whichever replica finds it first.
    """

    def __init__(self, store: JobStore, work: Callable[[Run], None], metrics: Metrics) -> None:
        self.store = store
        self._work = work
        self._outcomes = metrics.jobs
        self._replica = secrets.token_hex(8)
        self._active: tuple[Run, threading.Thread] | None = None
        self._stored: tuple[object, float] = None, 0
        self._watched: tuple[object, float] = None, 0
        """A job and its beat, with the time at which those were first seen."""

    def cancel(self, id: str) -> Job:
        self.store.change(id, {}, state="failed", step=None, error="It was cancelled.")
        if (active := self._active) and active[0].job.id == id:
            active[0].stopping.set()
        return self.store.get(id)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with BackgroundLoop("jobs", self._step, _LOOK_SECONDS):
                yield
        finally:
            if self._active:
                run, thread = self._active
                run.stopping.set()
                thread.join()
                with suppress(Stopped, Unavailable):
                    run.save(state="queued", step=None, attempts=run.job.attempts)

    def _step(self) -> None:
        if self._active and self._active[1].is_alive():
            return self._beat(self._active[0])
        self._active = None
        waiting = sorted(self.store.unfinished(), key=lambda job: job.state != "running")
        if not waiting or ((job := waiting[0]).state == "running" and self._is_alive(job)):
            return
        unchanged = {"beat": job.beat}
        if job.attempts >= _MOST_ATTEMPTS:
            error = f"The service stopped {job.attempts} times while it ran. It may lack memory."
            self.store.change(job.id, unchanged, state="failed", step=None, error=error)
            return
        taken = {"state": "running", "replica": self._replica, "attempts": job.attempts + 1}
        if self.store.change(job.id, unchanged, **taken):
            run = Run(job, self.store, self._replica)
            thread = threading.Thread(target=self._run, args=(run,), name="trustlora-job")
            self._active = run, thread
            thread.start()

    def _beat(self, run: Run) -> None:
        (stored, then), shown = self._stored, run.shown
        if shown != stored or time.monotonic() > then + _BEAT_SECONDS:
            with suppress(Stopped):
                run.save(**shown)
            self._stored = shown, time.monotonic()

    def _is_alive(self, job: Job) -> bool:
        """It goes by this replica's own clock, since replicas' clocks may disagree."""
        if not self.store.is_shared or job.replica == self._replica:
            return False
        if self._watched[0] != (job.id, job.beat):
            self._watched = (job.id, job.beat), time.monotonic()
        return time.monotonic() < self._watched[1] + _SILENT_SECONDS

    def _run(self, run: Run) -> None:
        outcome: dict[str, Any] = {"state": "done", "progress": 1}
        try:
            self._work(run)
        except Stopped:
            return
        except (TrustLoraError, OSError) as error:
            outcome = {"state": "failed", "error": str(error)}
        except Exception:
            _log.exception("The job %s failed.", run.job.id)
            outcome = {"state": "failed", "error": "It met a defect. Find its id in the log."}
        with suppress(Stopped, Unavailable):  # Once the database is back, it is begun again.
            run.save(**outcome, step=None)
            self._outcomes.labels(outcome["state"]).inc()
