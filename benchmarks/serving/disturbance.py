"""What one tenant's new α, or a hot swap, does to the others' latency."""

import asyncio
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.serving.load import Target, alpha_of, closed_loop, open_loop
from benchmarks.serving.race import Pace
from benchmarks.serving.servers import running
from trustlora.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE
from trustlora.model.manifest import read_manifest

TENANTS = 16
SECONDS_BETWEEN = 2


def disturbances(folder: Path, files: Sequence[bytes], pace: Pace) -> dict:
    adapter = folder / read_manifest(folder).adapters["semantic"]
    tensors = safetensors.numpy.load_file(adapter / WEIGHTS_FILE)
    with running(folder) as server, ThreadPoolExecutor(1) as pool:
        client, numbers = server.client, itertools.count(TENANTS)
        server.add_tenants(TENANTS + 1)

        def predict() -> None:
            headers = {"X-Tenant": f"t{TENANTS}"}
            client.post("/v1/predict", content=files[0], headers=headers).raise_for_status()

        def new_alpha() -> None:
            change = {"alpha": alpha_of(next(numbers))}
            client.patch(f"/v1/tenants/t{TENANTS}", json=change).raise_for_status()
            predict()

        def hot_swap() -> None:
            """Of an adapter that every tenant uses, so that all their merged weights are lost."""
            scale = np.float32(1 + next(numbers) / 1000)
            weights = safetensors.numpy.save({name: scale * t for name, t in tensors.items()})
            parts = {"config": (adapter / CONFIG_FILE).read_bytes(), "weights": weights}
            client.put("/v1/adapters/semantic", files=parts).raise_for_status()
            predict()

        def repeat(change: Callable[[], None], stop: threading.Event) -> None:
            while not stop.wait(SECONDS_BETWEEN):
                change()

        target, latencies = Target(server.url, files, TENANTS), defaultdict(list)
        rate = 0.4 * asyncio.run(closed_loop(target, 64, pace.seconds))
        for _ in range(pace.rounds):
            asyncio.run(open_loop(target, rate, pace.seconds))  # For the cache to fill again.
            for name, change in (
                ("Nothing", predict),
                ("A new α", new_alpha),
                ("A hot swap", hot_swap),
            ):
                changing = pool.submit(repeat, change, stop := threading.Event())
                latencies[name] += asyncio.run(open_loop(target, rate, 2 * pace.seconds))
                stop.set()
                changing.result()
    quantiles = {name: np.quantile(own, [0.5, 0.99]).tolist() for name, own in latencies.items()}
    return {"arrival_rate": rate, "requests": len(latencies["Nothing"]), "latencies": quantiles}
