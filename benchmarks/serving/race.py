"""One model on every server, in turns, so that a noisy spell hits them all."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.serving.limits import Limits
from benchmarks.serving.load import Target, closed_loop, open_loop
from benchmarks.serving.servers import OURS, PEERS, PEFT, Server, started

ENTRIES = [(OURS, 1), (OURS, 16), (OURS, 64), (OURS, 1000)]
ENTRIES += [
    (name, tenants) for name in PEERS for tenants in ((1, 16, 64) if name == PEFT else (1,))
]


@dataclass(frozen=True)
class Pace:
    rounds: int
    seconds: float


def race(folder: Path, files: Sequence[bytes], pace: Pace) -> dict:
    with ExitStack() as stack:
        options = ["--max-batch-size", "64"] if torch.cuda.is_available() else []
        servers = {OURS: stack.enter_context(started(OURS, folder, *options))}
        servers |= {name: stack.enter_context(started(name, folder)) for name in PEERS}
        with servers[OURS].awake():
            servers[OURS].add_tenants(1000)
            chosen = servers[OURS].client.get("/v1/model").json()
        limits = Limits(folder, files, chosen)

        # Enough to fill every lane's batch while as many again are being decoded.
        callers = max(4 * chosen["batch_size"], 24)

        def turns() -> Iterator[tuple[str, Target]]:
            for name, tenants in ENTRIES:
                with servers[name].awake():
                    yield f"{name}/{tenants}", Target(servers[name].url, files, tenants)

        # A whole round warms up, since a mix gets constant weights only once it is busy.
        for _, target in turns():
            asyncio.run(closed_loop(target, callers, pace.seconds))
        rates, latencies = defaultdict(list), defaultdict(list)
        for _ in range(pace.rounds):
            rates["forward"].append(limits.forward(pace.seconds))
            rates["decoding"].append(limits.decoding(pace.seconds / 4))
            rates["limit"].append(limits.together(rates["forward"][-1], rates["decoding"][-1]))
            for key, target in turns():
                rates[key].append(asyncio.run(closed_loop(target, callers, pace.seconds)))
        # A rate that every server can keep up with.
        rate = 0.6 * min(np.mean(rates[f"{name}/{tenants}"]) for name, tenants in ENTRIES)
        for key, target in turns():
            latencies[key] += asyncio.run(open_loop(target, rate, max(2 * pace.seconds, 50 / rate)))
        with servers[OURS].awake():
            seldom = min(np.mean(rates[f"{OURS}/1"]) / 4, 20)
            lone = asyncio.run(open_loop(Target(servers[OURS].url, files, 1), seldom, 15 / seldom))
            cache_mib = _metric(servers[OURS], "trustlora_cache_bytes") / 2**20
            in_int8 = _metric(servers[OURS], "trustlora_int8_images_total")
            on_constants = _metric(servers[OURS], "trustlora_constant_images_total")
            images = _metric(servers[OURS], "trustlora_batch_size_sum")
        return {
            "chosen": {
                key: chosen[key]
                for key in ("backend", "precision", "decoder", "batch_size", "unmerged_from_mixes")
            },
            "callers": callers,
            "rates": rates,
            "arrival_rate": rate,
            "requests": len(latencies[f"{OURS}/1"]),
            "latencies": {
                key: np.quantile(own, [0.5, 0.99]).tolist() for key, own in latencies.items()
            },
            "lone_p50": float(np.median(lone)),
            "peak_mib": {name: server.peak_mib() for name, server in servers.items()},
            "cache_mib": cache_mib,
            "int8_share": in_int8 / images,
            "constant_share": on_constants / images,
            "switch_seconds": limits.switch_seconds(),
        }


def _metric(server: Server, name: str) -> float:
    lines = server.client.get("/metrics").text.splitlines()
    return float(next(line for line in lines if line.startswith(f"{name} ")).split()[1])
