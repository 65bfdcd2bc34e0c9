"""What versions cost: their memory, a promotion's effect on others, and a shadow's on throughput.

    python -m benchmarks.operations.versions PHOTOS WORK

It needs the `bench` extra and Linux.
"""

import argparse
import asyncio
import io
import itertools
import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.markdown import header, row
from benchmarks.serving.load import Target, closed_loop, open_loop
from benchmarks.serving.servers import Server, running
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.model.archive import pack
from trustlora.model.folder import Model, load_model, save_weights
from trustlora.model.table_file import serialise_table
from trustlora.settings import MIB, starter_folder

VERSIONS = 10
ROUNDS = 3
SECONDS = 10
SECONDS_BETWEEN = 2


def _variant(starter: Model, number: int, work: Path) -> bytes:
    """A zip of the starter with a task delta and a head of its own, which answers nearly alike."""
    folder = shutil.copytree(starter.folder, work / str(number), dirs_exist_ok=True)
    scale, factors = 1 + number / 10_000, starter.task_delta.factors
    delta = Adapter({name: replace(own, b=scale * own.b) for name, own in factors.items()})
    starter.network.head.bias.add_(0.001)
    model = Model.unsaved(folder, starter.manifest, starter.network, delta, starter.adapters)
    save_weights(model)
    for path, table in zip(model.manifest.tables, starter.tables.values(), strict=True):
        mix = Mix.of(model.digest, model.adapters, table.coefficients)
        (folder / path).write_bytes(serialise_table(replace(table, mix=mix.id)))
    pack(folder, file := io.BytesIO())
    return file.getvalue()


def _metric(server: Server, name: str) -> float:
    lines = server.client.get("/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"trustlora_{name} "))


def _memory(server: Server, photos: Sequence[bytes], versions: int) -> tuple[float, float]:
    """MiB in all and in the cache, once each version has answered some requests."""
    for version, photo in itertools.product(range(1, versions + 1), photos[:8]):
        reply = server.client.post(server.url, content=photo, params={"version": version})
        reply.raise_for_status()
    assert _metric(server, "loaded_versions") == versions
    resident = psutil.Process(server.process.pid).memory_info().rss
    return resident / MIB, _metric(server, "cache_bytes") / MIB


def _promotions(server: Server, target: Target) -> dict[str, list[float]]:
    """The latencies of a tenant of `default`, alone and while another model changes version."""
    cold = itertools.cycle(range(2, VERSIONS))
    latest = [1]  # The last two live versions, the older first. Both are still loaded.

    def promote(version: int) -> None:
        server.client.post("/v1/models/other/promote", json={"version": version}).raise_for_status()
        latest[:] = latest[-1], version

    def promote_another() -> None:
        promote(next(version for version in cold if version not in latest))

    def repeat(change: Callable[[], None], stop: threading.Event) -> None:
        while not stop.wait(SECONDS_BETWEEN):
            change()

    changes = {
        "Nothing": lambda: None,
        "Promotions that must load their version": promote_another,
        "Promotions of a loaded version": lambda: promote(latest[0]),
    }
    rate = 0.4 * asyncio.run(closed_loop(target, 16, SECONDS / 2))
    latencies: dict[str, list[float]] = {name: [] for name in changes}
    with ThreadPoolExecutor(1) as pool:
        for _, (name, own) in itertools.product(range(ROUNDS), latencies.items()):
            stop = threading.Event()
            changing = pool.submit(repeat, changes[name], stop)
            own += asyncio.run(open_loop(target, rate, SECONDS))
            stop.set()
            changing.result()
    return latencies


def _shadow(server: Server, target: Target) -> dict[int | None, list[float]]:
    rates: dict[int | None, list[float]] = {None: [], 2: []}
    for _, (shadow, own) in itertools.product(range(ROUNDS), rates.items()):
        server.client.patch("/v1/tenants/t0", json={"shadow": shadow}).raise_for_status()
        own.append(asyncio.run(closed_loop(target, 64, SECONDS)))
        if shadow:  # What it still has waiting must not slow the next round.
            process = psutil.Process(server.process.pid)
            while process.cpu_percent(1) > 30:
                pass
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    options = parser.parse_args()
    photos = [path.read_bytes() for path in sorted(options.photos.iterdir())]
    starter = load_model(starter_folder(), torch.device("cpu"))
    zips = [_variant(starter, number, options.work / "versions") for number in range(1, VERSIONS)]
    with running(starter_folder()) as server:
        client = server.client
        print(header("Versions", "MiB", "In the cache", "Apart from it"))
        for count, more in ((1, []), (VERSIONS, zips)):
            for content in more:
                client.put("/v1/models/default", content=content).raise_for_status()
            whole, cached = _memory(server, photos, count)
            print(row(count, *(f"{mib:,.0f}" for mib in (whole, cached, whole - cached))))

        server.add_tenants(1)
        target = Target(server.url, photos, 1)
        print(header("Shadow", "Images a second in each round"))
        for shadow, rates in _shadow(server, target).items():
            print(row("Full" if shadow else "None", ", ".join(f"{rate:.1f}" for rate in rates)))
        answered, dropped = (
            _metric(server, f'shadow_images_total{{outcome="{outcome}"}}')
            for outcome in ("answered", "dropped")
        )
        print(f"The shadow answered {answered:.0f} images, and dropped {dropped:.0f}.")
        client.patch("/v1/tenants/t0", json={"shadow": None}).raise_for_status()

    # With room for few versions, most promotions must also load theirs from the database.
    with running(starter_folder(), "--max-loaded-versions", "3") as server:
        for content in zips:
            server.client.put("/v1/models/other", content=content).raise_for_status()
        server.add_tenants(1)
        server.client.put("/v1/tenants/moving", json={"model": "other"}).raise_for_status()
        print(header("Meanwhile", "Requests", "p50 ms", "p99 ms"))
        for name, own in _promotions(server, Target(server.url, photos, 1)).items():
            print(row(name, len(own), *(f"{1000 * q:.0f}" for q in np.quantile(own, (0.5, 0.99)))))
        loads = _metric(server, 'version_loads_total{outcome="loaded"}')
        print(f"{loads:.0f} of the promotions loaded their version.")


if __name__ == "__main__":
    main()
