"""One tenant sends eight 100-megapixel TIFFs at once, while a neighbour sends small photos.

    python -m benchmarks.operations.decoding PHOTOS WORK [--checkout OTHER]

It needs the `bench` extra and Linux. With --checkout it measures that checkout's service instead.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.markdown import header, row
from benchmarks.serving.models import model_folder
from benchmarks.serving.servers import OURS, Server, started
from trustlora.settings import MIB

FILES = 8
SIDE = 10_000
# RGB is the usual kind, and floats take the most work to convert.
MODES = ("RGB", "F")
SECONDS_ALONE = 4
PAUSE_SECONDS = 0.05


def _large_tiff(mode: str, work: Path) -> bytes:
    path = work / f"{SIDE}-{mode}.tiff"
    if not path.exists():
        work.mkdir(parents=True, exist_ok=True)
        patches = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 50, 4), np.uint8))
        image = patches.convert(mode).resize((SIDE, SIDE), Image.Resampling.NEAREST)
        image.save(path, compression="tiff_adobe_deflate")
    return path.read_bytes()


def _predict(server: Server, tenant: str, file: bytes) -> float:
    """The milliseconds that an answer took."""
    begun = time.perf_counter()
    server.client.post(server.url, content=file, headers={"X-Tenant": tenant}).raise_for_status()
    return 1000 * (time.perf_counter() - begun)


def _neighbour(server: Server, photos: Sequence[bytes], is_over: Callable[[], bool]) -> list[float]:
    times = []
    for photo in itertools.cycle(photos):
        times.append(_predict(server, "t1", photo))
        time.sleep(PAUSE_SECONDS)
        if is_over():
            break
    return times


def _round(server: Server, photos: Sequence[bytes], large: bytes) -> list[str]:
    """The neighbour alone and then beside the large files, as the cells of a row."""
    end = time.perf_counter() + SECONDS_ALONE
    alone = _neighbour(server, photos, lambda: time.perf_counter() > end)
    process = psutil.Process(server.process.pid)
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Forgets the peak so far.
    idle = server.peak_mib()
    with ThreadPoolExecutor(FILES) as pool:
        calls = [pool.submit(_predict, server, "t0", large) for _ in range(FILES)]
        beside = _neighbour(server, photos, lambda: all(call.done() for call in calls))
    memory = idle, server.peak_mib(), process.memory_info().rss / MIB
    spreads = np.quantile(alone, (0.5, 0.95)), np.quantile(beside, (0.5, 0.95, 1))
    return [
        *(f"{mib:,.0f}" for mib in memory),
        *(" / ".join(f"{ms:,.0f}" for ms in spread) for spread in spreads),
        f"{max(call.result() for call in calls) / 1000:.1f}",
    ]


def measure(
    model: Path, photos: Sequence[bytes], work: Path, checkout: Path | None = None
) -> Iterator[str]:
    files = {mode: _large_tiff(mode, work) for mode in MODES}
    with started(OURS, model, checkout=checkout) as server, server.awake():
        server.add_tenants(2)
        for tenant, photo in itertools.product(("t0", "t1"), photos[:5]):
            _predict(server, tenant, photo)
        yield header(
            *("Eight TIFFs", "Idle MiB", "Peak MiB", "MiB afterwards"),
            *("Neighbour alone, p50 / p95 ms", "Beside them, p50 / p95 / longest ms"),
            "Seconds for all eight",
        )
        for mode, large in files.items():
            yield row(mode, *_round(server, photos, large))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--checkout", type=Path)
    options = parser.parse_args()
    photos = [path.read_bytes() for path in sorted(options.photos.iterdir())]
    model = model_folder("starter", options.work / "serving")
    for line in measure(model, photos, options.work / "decoding", options.checkout):
        print(line, flush=True)


if __name__ == "__main__":
    main()
