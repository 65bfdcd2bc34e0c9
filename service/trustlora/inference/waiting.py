"""Waits in the event loop for the worker's futures."""

import asyncio
import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any


async def all_done(futures: Sequence[Future[Any]]) -> None:
    """Wakes the loop once for all of them. If the wait is cancelled, so are they."""
    if not futures:
        return
    loop, finished = asyncio.get_running_loop(), itertools.count(1)
    waiter = loop.create_future()

    def wake() -> None:
        if not waiter.done():
            waiter.set_result(None)

    def count(_: object) -> None:
        if next(finished) == len(futures) and not loop.is_closed():
            loop.call_soon_threadsafe(wake)

    for future in futures:
        future.add_done_callback(count)
    try:
        await waiter
    except asyncio.CancelledError:
        for future in futures:
            future.cancel()
        raise
