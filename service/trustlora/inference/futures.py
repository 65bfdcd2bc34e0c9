"""Waiting on the event loop for the work of other threads."""

import asyncio
from concurrent.futures import Future
from typing import TypeVar

_Value = TypeVar("_Value")


async def result_of(future: Future[_Value]) -> _Value:
    """Waits for another thread's future, which is cancelled if this wait is."""
    return future.result() if future.done() else await asyncio.wrap_future(future)
