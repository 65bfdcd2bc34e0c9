"""A front end's means of asking the service."""

import asyncio
import itertools
from typing import Any

from trustlora.api.front_ends.arena import ArenaWriter, Parcel
from trustlora.api.front_ends.link import Link
from trustlora.api.front_ends.messages import Question, Reply, ToFrontEnd, ToService


class ServiceClient:
    """The link and the arena, with a future for each question that awaits its reply."""

    def __init__(self, link: Link[ToService, ToFrontEnd], arena: ArenaWriter) -> None:
        self.arena = arena
        self.send = link.send
        self.gone = link.closed
        self.next_number = itertools.count().__next__
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[int, tuple[asyncio.Future[Any], Parcel | None]] = {}

    def ask(self, question: Question, parcel: Parcel | None = None) -> asyncio.Future[Any]:
        """The reply. The question's `parcel` is freed when that comes, and never by a cancel."""
        future = self._loop.create_future()
        self._waiting[question.number] = future, parcel
        self.send(question)
        return future

    def take(self, reply: Reply) -> None:
        future, parcel = self._waiting.pop(reply.number)
        if parcel:
            self.arena.free(parcel)
        settle(future, reply.outcome)


def settle(future: asyncio.Future[Any], outcome: object) -> None:
    """Gives a future its result or its exception, unless it has been cancelled."""
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
