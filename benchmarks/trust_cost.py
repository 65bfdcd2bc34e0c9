"""What TRUST costs on the starter: an image's time, and ordinary requests' latency beside it.

    python -m benchmarks.trust_cost DATA

DATA is as for `benchmarks.starter`. It uses CUDA where there is one.
"""

import argparse
import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from benchmarks.commands import serving
from benchmarks.markdown import header, row
from benchmarks.starter import TestSets
from trustlora.settings import starter_folder

BATCH = 16
ROUNDS = 3
REQUESTS = 100


def send(client: httpx.Client, images: Iterator[bytes], count: int, **query: bool) -> float:
    files = [("file", next(images)) for _ in range(count)]
    begun = time.perf_counter()
    client.post("/v1/predict", files=files, params=query).raise_for_status()
    return time.perf_counter() - begun


def ordinary(client: httpx.Client, images: Iterator[bytes], count: int) -> list[float]:
    """Random pauses make requests land anywhere in a TRUST step."""
    random, seconds = np.random.default_rng(0), []
    for _ in range(REQUESTS if count == 1 else REQUESTS // 4):
        time.sleep(random.uniform(0.02, 0.2))
        seconds.append(send(client, images, count))
    return seconds


def beside_trust(client: httpx.Client, images: Iterator[bytes], count: int) -> list[float]:
    stop = threading.Event()

    def flood() -> None:
        while not stop.is_set():
            send(client, images, BATCH, trust=True)

    with ThreadPoolExecutor(2) as pool:
        floods = [pool.submit(flood) for _ in range(2)]
        try:
            return ordinary(client, images, count)
        finally:
            stop.set()
            for future in floods:
                future.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    files = [image for image, _ in TestSets.load(parser.parse_args().data).default_traffic]
    images = itertools.cycle([files[i] for i in np.random.default_rng(0).permutation(len(files))])

    with serving(starter_folder()) as client:
        print("Device:", client.get("/v1/model").json()["device"])
        for trust in (False, True):
            seconds = [send(client, images, BATCH, trust=trust) for _ in range(9)][1:]
            print(
                f"trust={trust}: {1000 * np.mean(seconds) / BATCH:.1f} ms an image, {BATCH} at once"
            )
        print(
            header("Images a request", "Alone: p50, p95", "Beside TRUST: p50, p95", "p95's ratio")
        )
        for count in (1, 8):
            alone, beside = [], []
            for _ in range(ROUNDS):  # In turns, so that a noisy spell hits both.
                alone += ordinary(client, images, count)
                beside += beside_trust(client, images, count)
            before, after = (1000 * np.quantile(each, [0.5, 0.95]) for each in (alone, beside))
            pairs = (f"{median:.0f}, {slow:.0f} ms" for median, slow in (before, after))
            print(row(count, *pairs, f"{after[1] / before[1]:.2f}"), flush=True)


if __name__ == "__main__":
    main()
