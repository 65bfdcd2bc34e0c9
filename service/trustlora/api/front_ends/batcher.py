"""A front end's batcher, which runs and scores its decoded requests a group at a time."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trustlora.api.front_ends.messages import Observe, Run
from trustlora.api.front_ends.service_client import ServiceClient, settle
from trustlora.engine.results import Results
from trustlora.inference.classified import Classified, classify, inputs_of
from trustlora.inference.decoder import Decoded, Outcome
from trustlora.inference.observations import Assessment, Observation
from trustlora.inference.snapshot import PlanSnapshot

_LONGEST_WAIT = 0.05


class _Member(NamedTuple):
    ticket: int
    outcomes: list[Outcome]
    future: asyncio.Future[tuple[Classified, Assessment]]


@dataclass
class _Group:
    plan: PlanSnapshot
    members: list[_Member] = field(default_factory=list)
    images: int = 0


class Batcher:
    """Sends the service one job for all the ready requests that share a token.

    Requests become ready one by one, and a batch for each would cost the service many times as
    much. So while others are being admitted or decoded a request waits for them, until a batch is
    full. It never waits longer than those steps took it, and so hardly at all without a backlog.
    """

    def __init__(self, service: ServiceClient, batch_size: int) -> None:
        self._service = service
        self._batch_size = batch_size
        self._loop = asyncio.get_running_loop()
        self._groups: dict[int, _Group] = {}
        """By token."""
        self._images = self._preparing = 0
        self._due = math.inf
        self._sending: asyncio.Handle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def begin_preparing(self) -> float:
        self._preparing += 1
        return time.monotonic()

    def end_preparing(self) -> None:
        self._preparing -= 1
        if self._groups and not self._preparing:
            self._send_within(0)

    def add(
        self, token: int, plan: PlanSnapshot, ticket: int, outcomes: list[Outcome], begun: float
    ) -> asyncio.Future[tuple[Classified, Assessment]]:
        """A request's decisions and standing. `begun` is what `begin_preparing` returned."""
        member = _Member(ticket, outcomes, self._loop.create_future())
        group = self._groups.get(token) or self._groups.setdefault(token, _Group(plan))
        group.members.append(member)
        group.images += len(outcomes)
        self._images += len(outcomes)
        if group.images >= self._batch_size:  # In a longer job, its first would wait for its last.
            self._start(token)
        else:
            may_wait = self._preparing and self._images < self._batch_size
            self._send_within(min(time.monotonic() - begun, _LONGEST_WAIT) if may_wait else 0)
        return member.future

    def _send_within(self, seconds: float) -> None:
        if (due := time.monotonic() + seconds) < self._due:
            if self._sending:
                self._sending.cancel()
            self._due, self._sending = due, self._loop.call_later(seconds, self._send)

    def _send(self) -> None:
        self._due, self._sending = math.inf, None
        for token in list(self._groups):
            self._start(token)

    def _start(self, token: int) -> None:
        group = self._groups.pop(token)
        self._images -= group.images
        if self._sending and not self._groups:
            self._sending.cancel()
            self._due, self._sending = math.inf, None
        self._tasks.add(task := self._loop.create_task(self._answer(group.plan, group.members)))
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, plan: PlanSnapshot, members: list[_Member]) -> None:
        # A member whose future is done has been cancelled, and its ticket may have ended.
        members = [member for member in members if not member.future.done()]
        try:
            requests = [member.outcomes for member in members]
            answered = []
            for member, found in zip(
                members, classify(plan, requests, await self._run(members)), strict=True
            ):
                if isinstance(found, Exception):
                    settle(member.future, found)
                elif error := found.lone_error:
                    settle(member.future, error)
                elif not member.future.done():
                    answered.append((member, found))
            if answered:
                await self._observe(answered)
        except Exception as failure:
            for member in members:
                settle(member.future, failure)

    async def _run(self, members: Sequence[_Member]) -> Results:
        inputs = [inputs_of(member.outcomes) for member in members]
        if not (images := [image for own in inputs for image in own]):
            return Results(0, (), {})
        service, tickets = self._service, [member.ticket for member in members]
        parcel, are_files = service.arena.put(images), [isinstance(i, bytes) for i in images]
        run = Run(service.next_number(), tickets, list(map(len, inputs)), parcel, are_files)
        # The arena has the pixels now, and they would otherwise be held twice while they wait.
        del inputs, images
        for member in members:
            member.outcomes[:] = (
                own._replace(image=b"") if isinstance(own, Decoded) else own
                for own in member.outcomes
            )
        arrays, errors = await service.ask(run, parcel)
        unpacked = (np.ndarray(shape, kind, content) for content, kind, shape in arrays)
        return Results(len(are_files), tuple(unpacked), errors)

    async def _observe(self, answered: Sequence[tuple[_Member, Classified]]) -> None:
        seen = Observation.concatenate([found.observation() for _, found in answered])
        tickets, start = [member.ticket for member, _ in answered], 0
        assessment = await self._service.ask(Observe(self._service.next_number(), tickets, seen))
        for member, found in answered:
            settle(member.future, (found, assessment.part(start, len(found.inputs))))
            start += len(found.inputs)
