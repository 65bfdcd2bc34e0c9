"""Waiting images. Tenants take turns, and so do each tenant's mixes."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trustlora.engine.inputs import Image
from trustlora.errors import Unavailable
from trustlora.lora.mix import Mix

TURNS_BEFORE_BACKGROUND = 7


@dataclass(frozen=True, eq=False)
class Job:
    tenant: str | None
    """None for background work."""
    mix: Mix
    image: Image
    outputs: Future[Any] = field(default_factory=Future)


def settle(batch: Sequence[Job], results: Sequence[object]) -> None:
    for job, result in zip(batch, results, strict=True):
        with suppress(InvalidStateError):  # Cancelled, or given up on during a hang.
            if isinstance(result, Exception):
                job.outputs.set_exception(result)
            else:
                job.outputs.set_result(result)


class FairQueue:
    def __init__(self) -> None:
        self._lanes: OrderedDict[str, OrderedDict[str, deque[Job]]] = OrderedDict()
        self._background: deque[Job] = deque()
        self._turns_ahead = 0
        self._count = 0
        self._lock = threading.Lock()
        self._closed = False

    def put(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            if self._closed:
                raise Unavailable("The service is shutting down.")
            for job in jobs:
                self._count += 1
                if job.tenant is None:
                    self._background.append(job)
                else:
                    mixes = self._lanes.setdefault(job.tenant, OrderedDict())
                    mixes.setdefault(job.mix.id, deque()).append(job)

    def __len__(self) -> int:
        return self._count

    @property
    def has_tenants_waiting(self) -> bool:
        return bool(self._lanes)

    def take(self, most: int, *, mixed: bool = False) -> list[Job] | None:
        """The next batch, or None if nothing waits. Unless `mixed`, it has one mix.

        It never waits for a batch to fill: jobs gather by themselves while the device is busy.
        """
        with self._lock:
            batch: list[Job] = []
            while not batch:
                # Background work gets a turn now and then, or a busy service would never finish it.
                is_due = not self._lanes or self._turns_ahead >= TURNS_BEFORE_BACKGROUND
                if self._background and is_due:
                    batch, self._turns_ahead = self._background_turn(most), 0
                elif self._lanes:
                    batch = self._next_turn(most)
                    while mixed and self._lanes and len(batch) < most:
                        batch += self._next_turn(most - len(batch))
                    self._turns_ahead += bool(self._background)
                else:
                    return None
            return batch

    def take_quiet(self, most: int, flood: int) -> list[Job] | None:
        """All of a tenant that has at most `most` waiting, while another has `flood` or more."""
        with self._lock:
            if self._count <= flood:
                return None
            counts = {name: sum(map(len, mixes.values())) for name, mixes in self._lanes.items()}
            quiet = next((name for name, count in counts.items() if count <= most), None)
            if quiet is None or max(counts.values()) < flood:
                return None
            self._count -= counts[quiet]
            jobs = [job for lane in self._lanes.pop(quiet).values() for job in lane]
            return [job for job in jobs if job.outputs.set_running_or_notify_cancel()]

    def drain(self) -> list[Job]:
        with self._lock:
            lanes = [lane for mixes in self._lanes.values() for lane in mixes.values()]
            jobs = [job for lane in (*lanes, self._background) for job in lane]
            self._lanes, self._background, self._count = OrderedDict(), deque(), 0
            return jobs

    def close(self) -> None:
        with self._lock:
            self._closed = True

    def _background_turn(self, most: int) -> list[Job]:
        mix, batch = self._background[0].mix.id, list[Job]()
        while self._background and self._background[0].mix.id == mix and len(batch) < most:
            job = self._background.popleft()
            self._count -= 1
            if job.outputs.set_running_or_notify_cancel():
                batch.append(job)
        return batch

    def _next_turn(self, most: int) -> list[Job]:
        leader, mixes = next(iter(self._lanes.items()))
        mix = next(iter(mixes))
        batch: list[Job] = []
        # Other tenants on the same mix ride along where there is room.
        for tenant in [tenant for tenant, lanes in self._lanes.items() if mix in lanes]:
            lane = self._lanes[tenant][mix]
            while lane and len(batch) < most:
                job = lane.popleft()
                self._count -= 1
                if job.outputs.set_running_or_notify_cancel():
                    batch.append(job)
            if not lane:
                del self._lanes[tenant][mix]
                if not self._lanes[tenant]:
                    del self._lanes[tenant]
        if mix in mixes:
            mixes.move_to_end(mix)
        if leader in self._lanes:
            self._lanes.move_to_end(leader)
        return batch
