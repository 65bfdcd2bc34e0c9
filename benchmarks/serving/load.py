"""Sends JPEGs over HTTP: as fast as they are answered, or at a fixed rate."""

import asyncio
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import aiohttp
import numpy as np

_BOUNDARY = "b0undary7c1f"


def alpha_of(tenant: int) -> float:
    """The first is 0.5, and the first 101 all differ."""
    return (50 + 37 * tenant) % 101 / 100


@dataclass(frozen=True)
class Target:
    url: str
    files: Sequence[bytes]
    tenants: int
    images_a_request: int = 1

    def requests(self) -> Iterator[dict]:
        """Tenants in random order. All servers get multipart, as LitServe takes no raw body."""
        random, files = np.random.default_rng(), itertools.cycle(self.files)
        is_ours = self.url.endswith("/v1/predict")
        while True:
            tenant = f"t{random.integers(self.tenants)}"
            parts = [
                ('"file"; filename="a.jpg"', next(files)) for _ in range(self.images_a_request)
            ]
            parts += [] if is_ours else [('"tenant"', tenant.encode())]
            opening = f"--{_BOUNDARY}\r\nContent-Disposition: form-data; name=%s\r\n\r\n"
            body = b"".join((opening % name).encode() + data + b"\r\n" for name, data in parts)
            headers = {
                "Content-Type": f"multipart/form-data; boundary={_BOUNDARY}",
                "X-Tenant": tenant,
            }
            yield {"data": body + f"--{_BOUNDARY}--\r\n".encode(), "headers": headers}


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)


async def _send(session: aiohttp.ClientSession, target: Target, request: dict) -> None:
    async with session.post(target.url, **request) as response:
        await response.read()


async def closed_loop(target: Target, callers: int, seconds: float) -> float:
    """Images a second, from the first request to the last answer."""
    requests, begun, answered = target.requests(), time.perf_counter(), 0

    async def call(session: aiohttp.ClientSession) -> None:
        nonlocal answered
        while True:
            await _send(session, target, next(requests))
            answered += target.images_a_request
            if time.perf_counter() - begun > seconds:
                return

    async with _session() as session:
        await asyncio.gather(*(call(session) for _ in range(callers)))
    return answered / (time.perf_counter() - begun)


async def open_loop(target: Target, rate: float, seconds: float) -> list[float]:
    """Latencies from when each request was due, so that a stall cannot hide by delaying others."""
    requests, begun = target.requests(), time.perf_counter()

    async def call(session: aiohttp.ClientSession, due: float) -> float:
        await _send(session, target, next(requests))
        return time.perf_counter() - due

    async with _session() as session:
        calls = []
        for due in begun + np.arange(0, seconds, 1 / rate):
            await asyncio.sleep(due - time.perf_counter())
            calls.append(asyncio.create_task(call(session, due)))
        return await asyncio.gather(*calls)
