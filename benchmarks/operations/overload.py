"""One tenant sends five times the capacity, while another sends an image a second."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import uvloop

from benchmarks.markdown import header, row
from benchmarks.serving.load import Target, closed_loop
from benchmarks.serving.servers import running
from trustlora.settings import MIB

TIMES_CAPACITY = 5
PARTS = 10
QUIET_RATE = 1
# Under the service's 5 s, or a request could meet the closing of an idle connection.
KEEP_ALIVE_SECONDS = 2


class _Caller:
    """Bare HTTP. A library's client would take a tenth of the two cores that it shares."""

    def __init__(self, port: int, files: Sequence[bytes], tenant: str) -> None:
        head = f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nX-Tenant: {tenant}\r\n"
        whole = [f"{head}Content-Length: {len(file)}\r\n\r\n".encode() + file for file in files]
        self._port, self._requests = port, itertools.cycle(whole)
        self._idle: list[tuple[float, asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def status(self) -> int:
        while self._idle and time.perf_counter() - self._idle[-1][0] > KEEP_ALIVE_SECONDS:
            self._idle.pop()[2].close()
        reader, writer = (
            self._idle.pop()[1:]
            if self._idle
            else await asyncio.open_connection("127.0.0.1", self._port)
        )
        writer.write(next(self._requests))
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
        self._idle.append((time.perf_counter(), reader, writer))
        return int(head.split()[1])

    def close(self) -> None:
        for *_, writer in self._idle:
            writer.close()


async def _send(caller: _Caller, rate: float, seconds: float) -> list[tuple]:
    """For each request: when it was due, when it ended, and its status or failure."""
    begun, outcomes = time.perf_counter(), []

    async def call(due: float) -> None:
        try:
            outcome = await caller.status()
        except (OSError, EOFError) as error:
            outcome = type(error).__name__
        outcomes.append((due, time.perf_counter() - begun, outcome))

    with closing(caller):
        async with asyncio.TaskGroup() as calls:
            for due in np.arange(0, seconds, 1 / rate).tolist():
                await asyncio.sleep(begun + due - time.perf_counter())
                calls.create_task(call(due))
    return outcomes


def _clocks(service: psutil.Process) -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time(), sum(service.cpu_times()[:2])])


def _p95(outcomes: list[tuple]) -> float:
    return 1000 * np.quantile([ended - due for due, ended, _ in outcomes], 0.95)


def measure(model: Path, files: Sequence[bytes], seconds: float) -> Iterator[str]:
    with running(model) as server, ThreadPoolExecutor(2) as pool:
        server.add_tenants(2)
        target, process = Target(server.url, files, 1), psutil.Process(server.process.pid)
        asyncio.run(closed_loop(target, 64, 3))
        peak = asyncio.run(closed_loop(target, 64, 20))
        caller = partial(_Caller, server.client.base_url.port, files)
        alone = uvloop.run(_send(caller("t1"), 2 * QUIET_RATE, 30))
        before = _clocks(process)
        sending = [
            pool.submit(uvloop.run, _send(caller(tenant), rate, seconds))
            for tenant, rate in (("t0", TIMES_CAPACITY * peak), ("t1", QUIET_RATE))
        ]
        memory, span = [], seconds / PARTS
        for _ in range(PARTS):
            time.sleep(span)
            memory.append(process.memory_info().rss / MIB)
        flood, quiet = (own.result() for own in sending)
        elapsed, *spent = _clocks(process) - before
        cores = np.divide(spent, elapsed)
        peak_after = asyncio.run(closed_loop(target, 64, 20))
    answered = [ended for _, ended, outcome in flood + quiet if outcome == 200]
    rates = np.histogram(answered, PARTS, (0, seconds))[0] / span
    yield header("Seconds", "Images a second", "MiB")
    for part, (rate, mib) in enumerate(zip(rates, memory, strict=True), 1):
        yield row(f"{part * span:.0f}", f"{rate:.1f}", f"{mib:,.0f}")
    yield f"\nPeak: {peak:.1f} before, {peak_after:.1f} after. In the flood: {rates.mean():.1f}."
    yield f"Cores in use: {cores[0]:.2f} by the load generator, {cores[1]:.2f} by the service."
    for name, own in (("The flood", flood), ("The quiet tenant", quiet)):
        yield f"{name}: {dict(Counter(outcome for *_, outcome in own))}."
    yield f"The quiet tenant's p95: {_p95(alone):.0f} ms alone, {_p95(quiet):.0f} in the flood."
    yield f"A refusal's p95: {_p95([own for own in flood if own[2] == 429]):.0f} ms."
