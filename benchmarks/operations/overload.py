"""One tenant sends five times the capacity, while another sends an image a second."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import numpy as np
import psutil

from benchmarks.markdown import header, row
from benchmarks.serving.load import Target, closed_loop
from benchmarks.serving.servers import running
from trustlora.settings import MIB

TIMES_CAPACITY = 5
PARTS = 10
QUIET_RATE = 1


async def _send(target: Target, tenant: str, rate: float, seconds: float) -> list[tuple]:
    """For each request: when it was due, when it ended, and its status or failure."""
    requests, begun, outcomes = target.requests(), time.perf_counter(), []

    async def call(session: aiohttp.ClientSession, due: float) -> None:
        request = next(requests)
        request["headers"]["X-Tenant"] = tenant
        try:
            async with session.post(target.url, **request) as response:
                await response.read()
                outcome = response.status
        except (aiohttp.ClientError, TimeoutError) as error:
            outcome = type(error).__name__
        outcomes.append((due, time.perf_counter() - begun, outcome))

    # Under the service's 5 s, or a request could meet the closing of an idle connection.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as calls:
        for due in np.arange(0, seconds, 1 / rate):
            await asyncio.sleep(begun + due - time.perf_counter())
            calls.create_task(call(session, due))
    return outcomes


def _p95(outcomes: list[tuple]) -> float:
    return 1000 * np.quantile([ended - due for due, ended, _ in outcomes], 0.95)


def measure(model: Path, files: Sequence[bytes], seconds: float) -> Iterator[str]:
    with running(model) as server, ThreadPoolExecutor(2) as pool:
        server.add_tenants(2)
        target, process = Target(server.url, files, 1), psutil.Process(server.process.pid)
        asyncio.run(closed_loop(target, 64, 3))
        peak = asyncio.run(closed_loop(target, 64, 20))
        alone = asyncio.run(_send(target, "t1", 2 * QUIET_RATE, 30))
        sending = [
            pool.submit(asyncio.run, _send(target, tenant, rate, seconds))
            for tenant, rate in (("t0", TIMES_CAPACITY * peak), ("t1", QUIET_RATE))
        ]
        memory, span = [], seconds / PARTS
        for _ in range(PARTS):
            time.sleep(span)
            memory.append(process.memory_info().rss / MIB)
        flood, quiet = (own.result() for own in sending)
        peak_after = asyncio.run(closed_loop(target, 64, 20))
    answered = [ended for _, ended, outcome in flood + quiet if outcome == 200]
    rates = np.histogram(answered, PARTS, (0, seconds))[0] / span
    yield header("Seconds", "Images a second", "MiB")
    for part, (rate, mib) in enumerate(zip(rates, memory, strict=True), 1):
        yield row(f"{part * span:.0f}", f"{rate:.1f}", f"{mib:,.0f}")
    yield f"\nPeak: {peak:.1f} before, {peak_after:.1f} after. In the flood: {rates.mean():.1f}."
    for name, own in (("The flood", flood), ("The quiet tenant", quiet)):
        yield f"{name}: {dict(Counter(outcome for *_, outcome in own))}."
    yield f"The quiet tenant's p95: {_p95(alone):.0f} ms alone, {_p95(quiet):.0f} in the flood."
    yield f"A refusal's p95: {_p95([own for own in flood if own[2] == 429]):.0f} ms."
