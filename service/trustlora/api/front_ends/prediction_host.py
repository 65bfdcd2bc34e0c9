"""The service's side of the predictions that one front end answers."""

import asyncio
import itertools
import logging
import pickle
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trustlora.api.authorization import bad_key
from trustlora.api.front_ends import messages
from trustlora.api.front_ends.arena import ArenaReader
from trustlora.api.front_ends.link import Link
from trustlora.app import Service
from trustlora.engine.jobs import withdraw
from trustlora.engine.results import Results
from trustlora.errors import TrustLoraError
from trustlora.inference.futures import result_of
from trustlora.inference.observations import Assessment
from trustlora.inference.observer import Watched
from trustlora.inference.pipeline import snapshot_of, submit
from trustlora.registry.engines import ModelEngine
from trustlora.tenants.tenant import Tenant

_LATER = object()
"""What a handler returns if it has arranged for the reply to be sent later."""

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Ticket:
    """An admitted request, with the tenant as it was then."""

    tenant: Tenant
    engine: ModelEngine
    started: float
    held: int
    """Its room in the queue, until its images have run."""
    job: tuple[Future[Results], range] | None = None
    """While they wait or run: their job, and their places in it."""


class PredictionHost:
    """Answers a front end's questions on the event loop, with no task for an ordinary request."""

    def __init__(
        self,
        service: Service,
        link: Link[messages.ToFrontEnd, messages.ToService],
        arena: ArenaReader,
    ) -> None:
        self._service = service
        self._observer = service.pipeline.observer
        self._link = link
        self._arena = arena
        self._loop = asyncio.get_running_loop()
        self._parsed = service.metrics.front_end_requests.labels("parsed")
        self._tickets: dict[int, _Ticket] = {}
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        """By ticket, or by question for one that no ticket cancels."""
        self._tokens: dict[int, int] = {}
        """By the `id` of each living `Tenant` that has one."""
        self._next_token = itertools.count().__next__
        self._finished: deque[tuple[int, list[_Ticket], Future[Results]]] = deque()
        self._is_woken = False
        self._handlers: dict[type, Callable[[Any], object]] = {
            messages.Check: self._check,
            messages.Admit: self._admit,
            messages.Describe: self._describe,
            messages.Decode: self._decode,
            messages.Run: self._run,
            messages.Observe: self._observe,
            messages.Offer: self._offer,
            messages.Predict: self._predict,
        }

    def take(self, message: messages.Question | messages.Release | messages.Record) -> None:
        if isinstance(message, messages.Release):
            self._release(message.ticket)
        elif isinstance(message, messages.Record):
            self._service.metrics.observe_request(*message)
            self._parsed.inc()
        else:
            try:
                outcome = self._handlers[type(message)](message)
            except Exception as error:
                outcome = _portable(error)
            if outcome is not _LATER:
                self._link.send(messages.Reply(message.number, outcome))

    def cut_off(self) -> None:
        """Gives back all that the front end's requests held, since it has died."""
        for number in [*self._tickets, *self._tasks]:
            self._release(number)

    def _check(self, question: messages.Check) -> tuple[object, TrustLoraError | None]:
        _, digest, name = question
        holder = None
        if digest and (key := self._service.keys.key_for(digest)):
            holder, name = (key.scope, key.tenant, key.id), key.tenant
        try:
            self._service.tenants.get(name)
            self._service.admission.check(name)
        except TrustLoraError as refusal:
            return holder, refusal.with_traceback(None)
        return holder, None

    def _admit(self, question: messages.Admit) -> tuple[int, int] | None:
        number, digest, name, images = question
        self._check_key(digest)
        tenant, admission = self._service.tenants.get(name), self._service.admission
        if tenant.load_error or tenant.plan.policy.trust or not (engine := tenant.runtime.use()):
            return None
        admission.check(name, images, spend=True)
        admission.queue.take(name, images)
        self._tickets[number] = _Ticket(tenant, engine, time.perf_counter(), images)
        if (token := self._tokens.get(id(tenant))) is None:
            token = self._tokens[id(tenant)] = self._next_token()
            weakref.finalize(tenant, self._tokens.pop, id(tenant))
        return token, tenant.revision

    def _describe(self, question: messages.Describe) -> bytes:
        tenant = self._tickets[question.ticket].tenant
        return pickle.dumps(snapshot_of(tenant.runtime, tenant.plan).without_evidence())

    def _decode(self, question: messages.Decode) -> object:
        tenant, files = self._tickets[question.ticket].tenant, self._arena.copies(question.files)
        plan = snapshot_of(tenant.runtime, tenant.plan)

        async def decode() -> object:
            decoder = self._service.decoder
            return await result_of(decoder.submit(plan, tenant.name, files, needs_pixels=True))

        return self._reply_after(decode(), question.number, question.ticket)

    def _run(self, question: messages.Run) -> object:
        tickets = [self._tickets[number] for number in question.tickets]
        tenant, engine = tickets[0].tenant, tickets[0].engine
        size = tenant.runtime.preprocessing.input_size
        images = [
            view if is_file else np.ndarray((size, size, 3), np.uint8, view)
            for view, is_file in zip(
                self._arena.views(question.images), question.are_files, strict=True
            )
        ]
        job, start = submit(engine, tenant.name, tenant.plan, images), 0
        for ticket, count in zip(tickets, question.counts, strict=True):
            ticket.job = job, range(start, start := start + count)
        job.add_done_callback(partial(self._note_finished, question.number, tickets))
        return _LATER

    def _note_finished(self, number: int, tickets: list[_Ticket], job: Future[Results]) -> None:
        """Runs on the scheduler's thread. All the jobs of a batch share one waking of the loop."""
        self._finished.append((number, tickets, job))
        if not (self._is_woken or self._loop.is_closed()):
            self._is_woken = True
            self._loop.call_soon_threadsafe(self._reply_to_finished)

    def _reply_to_finished(self) -> None:
        self._is_woken = False
        while self._finished:
            number, tickets, job = self._finished.popleft()
            self._leave_queue(tickets)
            outcome: object
            if error := job.exception():
                outcome = _portable(error)
            else:
                results = job.result()
                arrays = [(own.tobytes(), own.dtype.char, own.shape) for own in results.arrays]
                portable = {own: _portable(own) for own in set(results.errors.values())}
                outcome = arrays, {place: portable[own] for place, own in results.errors.items()}
            self._link.send(messages.Reply(number, outcome))

    def _observe(self, question: messages.Observe) -> object:
        tickets = [self._tickets[number] for number in question.tickets]
        tenant, starts = tickets[0].tenant, [ticket.started for ticket in tickets]
        watched = self._observer.watch(tenant, tenant, question.seen)
        self._service.metrics.front_end_images.inc(len(watched.pictures))
        if not watched.must_store_alarm:
            return self._observer.assess(watched, starts)
        number = question.number
        return self._reply_after(self._assess_once_stored(watched, starts), number, number)

    async def _assess_once_stored(self, watched: Watched, starts: list[float]) -> Assessment:
        await self._observer.store_alarms()
        return self._observer.assess(watched, starts)

    def _offer(self, question: messages.Offer) -> None:
        tenant = self._tickets[question.ticket].tenant
        pairs = zip(question.images, self._arena.copies(question.files), strict=True)
        self._observer.offer(tenant, tenant, [image._replace(file=file) for image, file in pairs])

    def _predict(self, question: messages.Predict) -> object:
        number, digest, name, parcel, errors, options = question
        self._check_key(digest)
        files = [errors.get(place, file) for place, file in enumerate(self._arena.copies(parcel))]
        return self._reply_after(
            self._service.pipeline.predict(name, files, **options), number, number
        )

    def _check_key(self, digest: str | None) -> None:
        if digest and not self._service.keys.key_for(digest):
            raise bad_key()

    def _reply_after(self, work: Coroutine[Any, Any, object], number: int, ticket: int) -> object:
        """Replies when the work ends, or when the ticket's release has cancelled it."""

        def reply(task: asyncio.Task[object]) -> None:
            del self._tasks[ticket]
            error = CancelledError() if task.cancelled() else task.exception()
            self._link.send(messages.Reply(number, _portable(error) if error else task.result()))

        self._tasks[ticket] = self._loop.create_task(work)
        self._tasks[ticket].add_done_callback(reply)
        return _LATER

    def _release(self, number: int) -> None:
        if task := self._tasks.get(number):
            task.cancel()
        if (ticket := self._tickets.pop(number, None)) and ticket.held:
            if ticket.job:
                withdraw(*ticket.job)
            self._leave_queue([ticket])

    def _leave_queue(self, tickets: list[_Ticket]) -> None:
        held = 0
        for ticket in tickets:
            held, ticket.held, ticket.job = held + ticket.held, 0, None
        if held:
            self._service.admission.queue.give_back(tickets[0].tenant.name, held)


def _portable(error: BaseException) -> Exception:
    """An error as a front end gets it. A defect is logged here, since it may not be picklable."""
    if isinstance(error, TrustLoraError | CancelledError):
        with suppress(Exception):  # One that failed on the way would take the link with it.
            return pickle.loads(pickle.dumps(error))
    _log.error("A front end's request failed in the service.", exc_info=error)
    return RuntimeError(f"In the service: {error!r}")
