"""Jobs, the queue that forms batches from them, and their results.

A request is one job, and so are a front end's requests under one plan. The queue may divide a job
between batches, and join several in one. Either way its caller waits for one future, whose result
is arrays with a row for each image.
"""

import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from trustlora.engine.inputs import Image
from trustlora.engine.results import Arrays, Results, are_finite
from trustlora.errors import Unavailable
from trustlora.lora.mix import Mix

__all__ = [
    "Arrays",
    "Batch",
    "BatchExecutor",
    "FairQueue",
    "Job",
    "Results",
    "are_finite",
    "withdraw",
]


class BatchExecutor(Protocol):
    """What runs batches for one loaded model."""

    is_preemptible: bool
    """Whether its batches are so slow that they must give way to others between layers."""

    @property
    def batch_size(self) -> int: ...

    def launch(
        self, mixes: Sequence[Mix], images: Sequence[Image], lane: int
    ) -> Callable[[], Results]:
        """Starts a batch with a mix for each image, and returns a function that waits for it."""


class _JobFuture(Future[Results]):
    withdrawn: frozenset[int] = frozenset()


def withdraw(future: Future[Results], places: Iterable[int]) -> None:
    """Keeps some of a job's images from the device, unless they have left the queue already.

    It is for a job of several requests. Its future still completes, with errors in those places.
    """
    assert isinstance(future, _JobFuture)
    future.withdrawn = future.withdrawn.union(places)


@dataclass(eq=False)
class Job:
    """One or more images to run under one mix. Once `future` is cancelled, no more of them run."""

    executor: BatchExecutor
    """That of the `ModelRuntime` which the images were prepared for."""
    tenant: str | None
    """None for background work."""
    mix: Mix
    images: Sequence[Image]
    future: _JobFuture = field(default_factory=_JobFuture)
    scheduled: int = 0
    """How many of the images have left the queue."""
    _parts: dict[int, Results] = field(default_factory=dict)

    @property
    def waiting(self) -> int:
        return len(self.images) - self.scheduled

    def deliver(self, start: int, results: Results) -> None:
        """Takes the results of the images from `start` on. The last part completes the future."""
        parts = [results]
        if results.size < len(self.images):
            self._parts[start] = results
            parts = [part for _, part in sorted(self._parts.copy().items())]
        if sum(part.size for part in parts) == len(self.images):
            with suppress(InvalidStateError):  # It was cancelled, or failed during a hang.
                self.future.set_result(Results.concatenate(parts))

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


@dataclass(eq=False)
class Batch:
    """Images of one or more jobs, which one executor runs together."""

    executor: BatchExecutor
    limit: int
    mixes: list[Mix] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    parts: list[tuple[Job, int, int]] = field(default_factory=list)
    """Each job, with the position in it of its first image here, and their number."""

    @property
    def room(self) -> int:
        return self.limit - len(self.images)

    def add_next(self, job: Job) -> int:
        """Adds a job's next images, or skips a withdrawn one. Returns how many that was."""
        start, size = job.scheduled, min(job.waiting, self.room)
        if withdrawn := job.future.withdrawn:
            if start in withdrawn:
                job.deliver(start, Results(1, (), {0: CancelledError()}))
                return 1
            size = next((n for n in range(size) if start + n in withdrawn), size)
        self.parts.append((job, start, size))
        self.mixes += [job.mix] * size
        self.images.extend(job.images[start : start + size])
        return size

    def deliver(self, results: Results) -> None:
        offset = 0
        for job, start, size in self.parts:
            job.deliver(start, results.part(offset, size))
            offset += size


_Line = tuple[BatchExecutor, str]
"""An executor and a mix's id. Each tenant has a line of jobs for each."""


class FairQueue:
    """Waiting jobs. Tenants take turns, and so do each tenant's lines.

    Background work runs when no tenant waits, and otherwise after every
    `batches_before_background` of theirs, or a busy service would never finish it.
    """

    def __init__(self, batches_before_background: int) -> None:
        self._batches_before_background = batches_before_background
        self._batches_since_background = 0
        self._lines: OrderedDict[str | None, OrderedDict[_Line, deque[Job]]] = OrderedDict()
        self._sharers: dict[_Line, int] = {}
        """How many tenants have each line."""
        self._images = 0
        self._lock = threading.Lock()
        self._is_closed = False

    def __len__(self) -> int:
        """The number of images that wait."""
        return self._images

    @property
    def has_tenants_waiting(self) -> bool:
        return self.tenants_waiting > 0

    @property
    def tenants_waiting(self) -> int:
        return len(self._lines) - (None in self._lines)

    def put(self, job: Job) -> None:
        with self._lock:
            if self._is_closed:
                raise Unavailable("The service is shutting down.")
            lines = self._lines.setdefault(job.tenant, OrderedDict())
            if (line := (job.executor, job.mix.id)) not in lines:
                lines[line] = deque()
                self._sharers[line] = self._sharers.get(line, 0) + 1
            lines[line].append(job)
            self._images += job.waiting

    def take(self, most: int = sys.maxsize, *, mixed: bool = False) -> Batch | None:
        """The next batch, of `most` images or fewer. Unless `mixed`, it has one mix.

        It never waits for a batch to fill: jobs gather by themselves while the device is busy.
        """
        with self._lock:
            while self._lines:
                tenants = self._whose_turn()
                executor, _ = next(iter(self._lines[tenants[0]]))
                batch = Batch(executor, min(most, executor.batch_size))
                while self._add_turn(batch, tenants) and mixed and batch.room:
                    pass
                if batch.images:
                    return batch
            return None

    def take_quiet(self, most: int, flood: int) -> Batch | None:
        """A batch of a tenant with at most `most` images waiting, while another has `flood`."""
        with self._lock:
            if self._images <= flood:
                return None
            counts = {
                tenant: sum(job.waiting for jobs in lines.values() for job in jobs)
                for tenant, lines in self._lines.items()
                if tenant is not None
            }
            quiet = next((tenant for tenant, count in counts.items() if count <= most), None)
            if quiet is None or max(counts.values()) < flood:
                return None
            executor, _ = next(iter(self._lines[quiet]))
            batch = Batch(executor, most)
            while self._add_turn(batch, [quiet]):
                pass
            return batch if batch.images else None

    def drain(self) -> list[Job]:
        with self._lock:
            lines, self._lines, self._images = self._lines, OrderedDict(), 0
            self._sharers.clear()
            return [job for own in lines.values() for jobs in own.values() for job in jobs]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True

    def _whose_turn(self) -> list[str | None]:
        """The waiting tenants in their order, or None alone if background work is due."""
        if None in self._lines:
            is_due = self._batches_since_background >= self._batches_before_background
            if is_due or not self.has_tenants_waiting:
                self._batches_since_background = 0
                return [None]
            self._batches_since_background += 1
        return [tenant for tenant in self._lines if tenant is not None]

    def _add_turn(self, batch: Batch, tenants: list[str | None]) -> bool:
        """Adds the first tenant's next line, and sends it to the back. False if there is none."""
        turns = ((t, line) for t in tenants for line in self._lines.get(t, ()))
        leader, line = next((turn for turn in turns if turn[1][0] is batch.executor), (None, None))
        if line is None:
            return False
        # Other tenants on the same mix ride along where there is room, and keep their turns.
        for tenant in tenants if self._sharers[line] > 1 else [leader]:
            if batch.room and line in self._lines.get(tenant, ()):
                self._add_line(batch, tenant, line)
        if leader in self._lines:
            self._lines.move_to_end(leader)
        tenants.append(tenants.pop(tenants.index(leader)))
        return True

    def _add_line(self, batch: Batch, tenant: str | None, line: _Line) -> None:
        lines = self._lines[tenant]
        jobs = lines[line]
        while jobs and batch.room:
            job = jobs[0]
            size = job.waiting if job.future.done() else batch.add_next(job)
            job.scheduled += size
            self._images -= size
            if not job.waiting:
                jobs.popleft()
        if jobs:
            lines.move_to_end(line)
        else:
            del lines[line]
            if others := self._sharers.pop(line) - 1:
                self._sharers[line] = others
        if not lines:
            del self._lines[tenant]
