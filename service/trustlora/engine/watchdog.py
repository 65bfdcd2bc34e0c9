"""The watchdog, which notices a scheduler that has died or hangs."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from trustlora.background import BackgroundLoop
from trustlora.engine.jobs import Batch, FairQueue
from trustlora.errors import Unavailable

_TICK_SECONDS = 0.25

_log = logging.getLogger(__name__)


class Watchdog:
    """Fails the waiting jobs and the health probes while a lane is dead or stuck.

    It counts its own ticks, so that a pause of the whole process is not taken for a hang.
    """

    def __init__(self, limit_seconds: float, queues: Sequence[FairQueue]) -> None:
        self.loop = BackgroundLoop("watchdog", self._tick, _TICK_SECONDS)
        self._limit_seconds = limit_seconds
        self._queues = queues
        self._ticks = 0
        self._beats: dict[int, int] = {}
        """By thread, while it has work: the tick of its last sign of life."""
        self._running: set[Batch] = set()
        self._cause_of_death: str | None = None
        self._hangs = False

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

    def begin(self, batch: Batch) -> None:
        self.beat()
        self._running.add(batch)

    def end(self, batch: Batch) -> None:
        self._running.discard(batch)

    def died(self, cause: str) -> None:
        self._cause_of_death = self._cause_of_death or cause
        self._fail_all()

    def _tick(self) -> None:
        longest = self._ticks - min(self._beats.copy().values(), default=self._ticks)
        self._ticks += 1
        hung, self._hangs = self._hangs, longest * _TICK_SECONDS >= self._limit_seconds
        if self._hangs != hung:
            _log.error("%s", self.problem or "The worker runs again.")
        if self.problem:
            self._fail_all()

    def _fail_all(self) -> None:
        running = [job for batch in self._running.copy() for job, _, _ in batch.parts]
        for job in running + [job for queue in self._queues for job in queue.drain()]:
            job.fail(Unavailable(self.problem))
