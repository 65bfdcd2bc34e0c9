"""Notices a worker that has died or hangs, so that callers and probes hear of it."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from trustlora.engine.jobs import Job, settle
from trustlora.errors import Unavailable

_TICK_SECONDS = 0.25

_log = logging.getLogger(__name__)


class Watchdog:
    """It counts its own ticks, so that a pause of the whole process is not taken for a hang."""

    def __init__(self, limit_seconds: float, drain: Callable[[], list[Job]]) -> None:
        self._limit_seconds = limit_seconds
        self._drain = drain
        self._ticks = 0
        self._beats: dict[int, int] = {}
        """By thread, while it has work: the tick of its last sign of life."""
        self._running: set[Job] = set()
        self._cause_of_death: str | None = None
        self._hangs = False
        self._stop = threading.Event()
        threading.Thread(target=self._watch, name="trustlora-watchdog", daemon=True).start()

    @property
    def problem(self) -> str | None:
        if self._cause_of_death:
            return f"The worker has stopped: {self._cause_of_death}. Restart the service."
        if self._hangs:
            return (
                f"The worker has been stuck for {self._limit_seconds:g} s. Restart the service. "
                "If the model is only slow, raise --worker-timeout."
            )
        return None

    def beat(self) -> None:
        self._beats[threading.get_ident()] = self._ticks

    @contextmanager
    def resting(self) -> Iterator[None]:
        self._beats.pop(threading.get_ident(), None)
        yield
        self.beat()

    def begin(self, batch: Sequence[Job]) -> None:
        self.beat()
        self._running.update(batch)

    def end(self, batch: Sequence[Job]) -> None:
        self._running.difference_update(batch)

    def died(self, cause: str) -> None:
        self._cause_of_death = self._cause_of_death or cause
        self._fail_all()

    def close(self) -> None:
        self._stop.set()
        self.died("the service is shutting down")

    def _watch(self) -> None:
        while not self._stop.wait(_TICK_SECONDS):
            longest = self._ticks - min(self._beats.copy().values(), default=self._ticks)
            self._ticks += 1
            hung, self._hangs = self._hangs, longest * _TICK_SECONDS >= self._limit_seconds
            if self._hangs != hung:
                _log.error("%s", self.problem or "The worker runs again.")
            if self.problem:
                self._fail_all()

    def _fail_all(self) -> None:
        jobs = [*self._running.copy(), *self._drain()]
        self._running.difference_update(jobs)
        settle(jobs, [Unavailable(self.problem) for _ in jobs])
