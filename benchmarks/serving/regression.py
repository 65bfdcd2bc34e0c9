"""This checkout's throughput and memory against another's, such as the last release's, in one run.

    python -m benchmarks.serving.regression PHOTOS WORK CHECKOUT

The other checkout runs on this environment's packages. The two servers take turns, and each round
begins with the one that went last, so that a drift in the machine's speed hits both.
"""

import argparse
import asyncio
import io
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.stats import sem

from benchmarks.markdown import header, row
from benchmarks.serving.load import Target, closed_loop
from benchmarks.serving.servers import OURS, Server, started
from trustlora.settings import starter_folder


class Load(NamedTuple):
    tenants: int
    images_a_request: int
    callers: int


# Both get one back end, so that a different choice at start is not taken for a change in the code.
_FIXED = ("--backend", "onnx", "--precision", "float32", "--max-batch-size", "8")
_FIXED += ("--decoder", "exact")
_CEILING = [Load(1, 1, 256), Load(1, 16, 16)]
CASES = {
    "starter": ("starter", _FIXED, [Load(1, 1, 32), Load(64, 1, 32)]),
    "starter-by-default": ("starter", (), [Load(1, 1, 32), Load(64, 1, 32)]),
    "resnet-50-by-default": ("resnet-50", (), [Load(1, 1, 32), Load(64, 1, 32)]),
    "tiny": ("tiny", (), _CEILING),
    "tiny-with-front-end": ("tiny", ("--front-ends", "1"), _CEILING),
}


def tiny_jpegs() -> list[bytes]:
    files = []
    for pixels in np.random.default_rng(0).integers(0, 256, (1000, 8, 8, 3), np.uint8):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    return files


def written_by(checkout: Path, model: str, work: Path) -> Path:
    """A model's folder as the other checkout writes it, since it may not read today's format."""
    if model == "starter":
        return starter_folder()
    code = "import pathlib, sys; from benchmarks.serving.models import model_folder; "
    code += "model_folder(sys.argv[1], pathlib.Path(sys.argv[2]))"
    variables = os.environ | {"PYTHONPATH": "service"}
    command = [sys.executable, "-c", code, model, work.resolve()]
    subprocess.run(command, cwd=checkout, env=variables, check=True)
    return work / model


def rate(server: Server, files: Sequence[bytes], load: Load, seconds: float) -> float:
    with server.awake():
        target = Target(server.url, files, load.tenants, load.images_a_request)
        return asyncio.run(closed_loop(target, load.callers, seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("photos", "work", "checkout"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    photos = [path.read_bytes() for path in sorted(options.photos.iterdir())]
    print(header("Case", "Tenants", "Images a request", "The other", "This one", "Ratio"))
    for case in options.cases:
        model, flags, loads = CASES[case]
        folder = written_by(options.checkout, model, options.work / "regression")
        files = tiny_jpegs() if model == "tiny" else photos
        with (
            started(OURS, folder, *flags, checkout=options.checkout) as other,
            started(OURS, folder, *flags) as own,
        ):
            backends = []  # A close timing at start picks either, and their memory differs.
            for server in (other, own):
                with server.awake():
                    server.add_tenants(64)
                    backends.append(server.client.get("/v1/model").json()["backend"])
            print(row(f"{case}: back end", "", "", *backends, ""), flush=True)
            for load in loads:
                rates = np.zeros((options.rounds + 1, 2))
                for number, turn in enumerate(rates):
                    for side in (number % 2, 1 - number % 2):
                        turn[side] = rate((other, own)[side], files, load, options.seconds)
                before, after = rates[1:].T  # The first round only warms the caches.
                ratio = f"{np.mean(after / before):.2f} ± {sem(after / before):.2f}"
                means = f"{before.mean():,.1f}", f"{after.mean():,.1f}"
                print(row(case, *map(str, load[:2]), *means, ratio), flush=True)
            peaks = [server.peak_mib() for server in (other, own)]
            cells = *(f"{peak:,.0f}" for peak in peaks), f"{peaks[1] / peaks[0]:.2f}"
            print(row(f"{case}: peak MiB", "", "", *cells), flush=True)


if __name__ == "__main__":
    main()
