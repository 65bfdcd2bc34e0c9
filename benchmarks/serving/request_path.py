"""The CPU time that a request of one JPEG costs the device's process, and a front end.

    python -m benchmarks.serving.request_path PHOTOS WORK [--checkout OTHER]

The times are the processes' own, so other work adds only what it costs their caches. The model is
`tiny`, whose forward pass is stated apart. So are decoding, and what the service's background loops
take with no request at all, which does not grow with the load. It needs Linux.
"""

import argparse
import asyncio
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import uvloop
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serving.load import alpha_of
from benchmarks.serving.metered import GAUGE
from benchmarks.serving.models import model_folder
from benchmarks.serving.servers import Server

_ADMIN_KEY = "benchmark"
# More than monitoring remembers, so that it finds no image to be a repeat.
_PICTURES = 1000
# The tables of `tiny` are random, so each tenant soon stores a drift alarm, once.
_WARM_UP_A_TENANT = 170
_COLUMNS = (
    *("Front ends", "Decoder", "Tenants", "Answered a second", "Images a batch"),
    *("Device's process, µs an image", "its network", "its decoding", "its idling"),
    *("Front end, µs a request", "requests a second", "its decoding, µs", "Peak MiB"),
)


def pictures(photos: Path, work: Path) -> list[bytes]:
    """Distinct JPEGs of about the photos' own size: a random crop of each, in turn."""
    random, folder = np.random.default_rng(0), work / "crops"
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.jpg" for number in range(_PICTURES)]
    for path, photo in zip(paths, itertools.cycle(sorted(photos.iterdir()))):
        if not path.exists():
            with Image.open(photo) as image:
                margins = random.uniform(0, 0.15, 4) * (image.size * 2)
                box = (*margins[:2], *(image.size - margins[2:]))
                image.convert("RGB").crop(box).save(
                    file := io.BytesIO(), "JPEG", quality=95, subsampling=0
                )
            path.write_bytes(file.getvalue())
    return [path.read_bytes() for path in paths]


class _Caller(asyncio.Protocol):
    """A connection that sends its next request as soon as its last one is answered."""

    def __init__(self, requests: Iterator[tuple[bytes, bytes]], statuses: Counter[bytes]) -> None:
        self._requests, self._statuses, self._reply = requests, statuses, b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        transport.writelines(next(self._requests))

    def data_received(self, data: bytes) -> None:
        self._reply += data
        head, has_head, body = self._reply.partition(b"\r\n\r\n")
        if has_head and len(body) == int(head.partition(b"content-length: ")[2].split()[0]):
            self._statuses[head.split()[1]] += 1
            self._reply = b""
            self._transport.writelines(next(self._requests))


def _requests(files: Sequence[bytes], keys: Sequence[str]) -> Iterator[tuple[bytes, bytes]]:
    """Heads and bodies, built beforehand, in random order. Each tenant goes through all files."""
    head = "POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: image/jpeg\r\n"
    head += "Authorization: Bearer {}\r\nContent-Length: {}\r\n\r\n"
    random, requests = np.random.default_rng(0), []
    rounds = [itertools.cycle(random.permutation(len(files)).tolist()) for _ in keys]
    for tenant in random.permutation(np.arange(len(keys)).repeat(len(files))):
        file = files[next(rounds[tenant])]
        requests.append((head.format(keys[tenant], len(file)).encode(), file))
    return itertools.cycle(requests)


def _reading(server: Server) -> Counter[str]:
    """The counts and the seconds of CPU so far."""
    found = Counter({"clock": time.monotonic()})
    for family in text_string_to_metric_families(server.client.get("/metrics").text):
        for sample in family.samples:
            found[sample.labels["part"] if sample.name == GAUGE else sample.name] += sample.value
    for child in psutil.Process(server.process.pid).children():
        for thread in child.threads():  # All but the event loop's are the decoder's.
            part = "front end" if thread.id == child.pid else "front end's decoding"
            found[part] += thread.user_time + thread.system_time
    return found


async def _spent(
    server: Server,
    requests: Iterator[tuple[bytes, bytes]],
    options: argparse.Namespace,
    warm_up: int,
) -> list[Counter[str]]:
    """What each round spent, after `warm_up` requests."""
    loop, url, statuses = asyncio.get_running_loop(), server.client.base_url, Counter[bytes]()
    connections = [
        await loop.create_connection(lambda: _Caller(requests, statuses), url.host, url.port)
        for _ in range(options.callers)
    ]
    while statuses.total() < warm_up:
        await asyncio.sleep(0.1)
    readings = [await asyncio.to_thread(_reading, server)]
    for _ in range(options.rounds):
        await asyncio.sleep(options.seconds)
        readings.append(await asyncio.to_thread(_reading, server))
    for transport, _ in connections:
        transport.abort()
    if set(statuses) != {b"200"}:
        raise SystemExit(f"Not every request was answered: {statuses}")
    return [after - before for before, after in itertools.pairwise(readings)]


@contextmanager
def _serving(model: Path, front_ends: int, decoder: str, checkout: Path | None) -> Iterator[Server]:
    variables = os.environ | {"TRUSTLORA_ADMIN_KEY": _ADMIN_KEY}
    if checkout:
        variables["PYTHONPATH"] = str(checkout.resolve() / "service")
    with tempfile.TemporaryDirectory() as state:
        arguments = "benchmarks.serving.metered", model, state, str(front_ends), decoder
        with subprocess.Popen(
            [sys.executable, "-m", *arguments], stdout=subprocess.PIPE, text=True, env=variables
        ) as process:
            try:
                if not (address := process.stdout.readline().strip()):
                    raise SystemExit("The service did not start.")
                options = {"headers": {"Authorization": f"Bearer {_ADMIN_KEY}"}, "timeout": 60}
                with httpx.Client(base_url=address, trust_env=False, **options) as client:
                    yield Server(process, client, f"{address}/v1/predict")
            finally:
                process.kill()


def _idle(server: Server, seconds: float) -> float:
    """The share of a core that the service takes with no request, for its background loops."""
    before = _reading(server)
    time.sleep(seconds)
    spent = _reading(server) - before
    return spent["all"] / spent["clock"]


def _figures(spent: Counter[str], idle: float) -> list[float]:
    images = spent["trustlora_predictions_total"]
    each = Counter({part: 1e6 * seconds / images for part, seconds in spent.items()})
    batch = spent["trustlora_batch_size_sum"] / spent["trustlora_batch_size_count"]
    apart = each["network"], each["decoding"], idle * each["clock"]
    figures = [images / spent["clock"], batch, each["all"] - sum(apart), *apart]
    if own := each["front end"]:
        figures += [own, 1e6 / own, each["front end's decoding"]]
    return figures


def _cells(rounds: Sequence[Counter[str]], idle: float) -> list[str]:
    """The rounds' medians, and for the two figures that matter most, their range too."""
    columns = np.array([_figures(spent, idle) for spent in rounds]).T
    cells = [f"{np.median(column):,.0f}" for column in columns]
    for place in {2, 6}.intersection(range(len(cells))):
        cells[place] += f" ({columns[place].min():,.0f} to {columns[place].max():,.0f})"
    return cells + [""] * (9 - len(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--checkout", type=Path, help="Measure the service of another checkout.")
    parser.add_argument("--front-ends", type=int, nargs="+", default=[1, 0])
    parser.add_argument("--decoders", nargs="+", default=["device", "exact"])
    parser.add_argument("--tenants", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--callers", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model = model_folder("tiny", options.work / "serving")
    files = pictures(options.photos, options.work / "serving")
    print(f"{len(files)} JPEGs of {np.mean(list(map(len, files))) / 1000:.0f} kB on average.\n")
    print("|", " | ".join(_COLUMNS), "|\n" + "|---" * len(_COLUMNS) + "|")
    for front_ends, decoder in itertools.product(options.front_ends, options.decoders):
        with _serving(model, front_ends, decoder, options.checkout) as server:
            keys = []
            for number in range(max(options.tenants)):
                path, policy = (
                    f"/v1/tenants/t{number}",
                    {"alpha": alpha_of(number), "threshold": 0.5},
                )
                server.client.put(path, json=policy).raise_for_status()
                keys.append(
                    server.client.post(f"{path}/keys", json={"scope": "predict"}).json()["key"]
                )
            idle = _idle(server, options.seconds)
            for tenants in options.tenants:
                requests = _requests(files, keys[:tenants])
                warm_up = max(2 * _PICTURES, _WARM_UP_A_TENANT * tenants)
                spent = uvloop.run(_spent(server, requests, options, warm_up))
                row = (
                    front_ends,
                    decoder,
                    tenants,
                    *_cells(spent, idle),
                    f"{server.peak_mib():,.0f}",
                )
                print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
