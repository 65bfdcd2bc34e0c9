"""What keeping pictures costs, and how the queue and its groups do with 100,000 of them.

    python -m benchmarks.operations.review PHOTOS WORK

It needs the `bench` extra and Linux.
"""

import argparse
import asyncio
import io
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.markdown import header, row
from benchmarks.serving.load import Target, closed_loop
from benchmarks.serving.servers import running
from trustlora.decision.signals import unit
from trustlora.feedback.prediction_ids import PredictionIdSigner
from trustlora.review.store import NewPicture, PictureStore
from trustlora.settings import Settings, starter_folder
from trustlora.store.opening import open_database
from trustlora.store.secrets import shared_secret

KEPT = 100_000
ROUNDS = 4
SECONDS = 10
WIDTH = 384


def _distinct(photos: Sequence[bytes], count: int) -> list[bytes]:
    """Crops of the photos, since further copies of a picture would not be kept."""
    random, files = np.random.default_rng(0), []
    for number in range(count):
        photo = Image.open(io.BytesIO(photos[number % len(photos)])).convert("RGB")
        corners = random.uniform((0, 0, 0.8, 0.8), (0.2, 0.2, 1, 1)) * np.tile(photo.size, 2)
        photo.crop(tuple(corners)).save(file := io.BytesIO(), "JPEG", quality=95)
        files.append(file.getvalue())
    return files


def throughput(photos: Sequence[bytes]) -> None:
    files = _distinct(photos, 600)
    with running(starter_folder()) as server:
        server.add_tenants(1)
        client, rates = server.client, {"none": [], "review": []}
        asyncio.run(closed_loop(Target(server.url, files, 1), 32, SECONDS / 2))
        for number in range(ROUNDS):
            for keep in sorted(rates, reverse=number % 2 == 1):
                policy = {"keep_images": keep, "audit_rate": 1}
                client.patch("/v1/tenants/t0", json=policy).raise_for_status()
                rate = asyncio.run(closed_loop(Target(server.url, files, 1), 32, SECONDS))
                rates[keep].append(rate)
                kept = client.get("/v1/tenants/t0/review/summary").json()["open"]
                assert (kept > 0.9 * rate * SECONDS) == (keep == "review")
                client.delete("/v1/tenants/t0/review").raise_for_status()
    print(header("keep_images", "Images a second", "In each round"))
    for keep, own in rates.items():
        print(row(keep, f"{np.mean(own):.1f}", ", ".join(f"{rate:.1f}" for rate in own)))
    print(f"The files are {np.mean([len(file) for file in files]) / 1000:.0f} kB on average.")


def _fill(file: Path, token: str) -> None:
    """Writes the pictures straight to the database, since predicting them would take an hour."""
    random, now = np.random.default_rng(0), time.time()
    centres = random.normal(size=(20, WIDTH))
    with open_database(file) as database:
        signer = PredictionIdSigner(shared_secret(database, "prediction ids"))
        record, store = signer.open(token), PictureStore(database, Settings())
        for start in range(0, KEPT, 5000):
            points = unit(random.choice(centres, 5000) + 2 * random.normal(size=(5000, WIDTH)))
            pictures = []
            for number, point in enumerate(points.astype(np.float16), start):
                key = {"tenant": "default", "nonce": f"{number:018x}"}
                facts = {
                    "token": signer.sign(type(record)(**vars(record) | key)),
                    **{"issued_at": now - KEPT + number, "image": number, "audit": number % 5 == 0},
                    **{"reason": "unknown", "answer": "cat", "version": 1, "size": 2000},
                    **{"status": "open", "leased_until": 0},
                }
                parts = {"thumbnail": random.bytes(192), "features": point.tobytes()}
                rest = {"trunk": "", "novelty": 0, "content": random.bytes(2000)}
                pictures.append(NewPicture(key | facts, key | parts | rest))
            store.add("default", pictures)


def long_queue(photos: Sequence[bytes], work: Path) -> None:
    with tempfile.TemporaryDirectory(dir=work) as state:
        options = "--state-dir", state, "--backend", "torch"
        with running(starter_folder(), *options) as server:
            token = server.client.post(server.url, content=photos[0]).json()["results"][0]["id"]
        _fill(Path(state, "trustlora.db"), token)
        with running(starter_folder(), *options) as server:
            client, queue = server.client, "/v1/tenants/default/review"
            assert client.get(f"{queue}/summary").json()["open"] == KEPT
            late = f"{time.time() - 500:.3f}-{0:018x}"
            print(header(f"With {KEPT:,} kept", "Median ms", "Longest of 10"))
            for title, method, path, body in (
                ("The first page of 100", "GET", queue, None),
                ("A late page", "GET", f"{queue}?after={late}", None),
                ("A reviewer's claim", "POST", f"{queue}/claim", {"reviewer": "a", "count": 3}),
                ("The summary", "GET", f"{queue}/summary", None),
                ("The groups", "GET", f"{queue}/groups", None),
            ):
                replies = [client.request(method, path, json=body) for _ in range(10)]
                times = [1000 * own.raise_for_status().elapsed.total_seconds() for own in replies]
                print(row(title, f"{np.median(times):.0f}", f"{max(times):.0f}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    options = parser.parse_args()
    photos = [path.read_bytes() for path in sorted(options.photos.iterdir())]
    options.work.mkdir(parents=True, exist_ok=True)
    throughput(photos)
    long_queue(photos, options.work)


if __name__ == "__main__":
    main()
