"""SIGKILL at random moments during writes, on one database. Then SIGTERM under load."""

import io
import itertools
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
import numpy as np
import safetensors.numpy
from PIL import Image

from benchmarks.serving.servers import running
from trustlora.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE
from trustlora.model.manifest import read_manifest

Fact = tuple[str, object, object]
"""A kind of write, and two values that identify one."""


def _noise(number: int) -> bytes:
    pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class WriteContext:
    """Each method makes a write unlike any other, and returns what the service acknowledged."""

    def __init__(self, model: Path) -> None:
        adapter = model / read_manifest(model).adapters["semantic"]
        self._config = (adapter / CONFIG_FILE).read_bytes()
        self._tensors = safetensors.numpy.load_file(adapter / WEIGHTS_FILE)
        self._numbers = itertools.count(1)

    def policy(self, client: httpx.Client) -> Fact:
        policy = {"threshold": 0.5, "audit_rate": next(self._numbers) / 1e6}
        reply = client.put("/v1/tenants/shop", json=policy).raise_for_status().json()
        return "policy changes", reply["revision"], policy["audit_rate"]

    def upload(self, client: httpx.Client) -> Fact:
        scale = np.float32(1 + next(self._numbers) / 1e5)
        weights = safetensors.numpy.save({name: scale * t for name, t in self._tensors.items()})
        parts = {"config": self._config, "weights": weights}
        reply = client.put("/v1/adapters/night", files=parts).raise_for_status().json()
        return "uploads", reply["version"], reply["digest"]

    def label(self, client: httpx.Client) -> Fact:
        predicted = client.post("/v1/predict", content=_noise(next(self._numbers)))
        (answer,) = predicted.raise_for_status().json()["results"]
        items = [{"id": answer["id"], "label": "3"}]
        (result,) = client.post("/v1/feedback", json={"items": items}).json()["results"]
        return "labels", result["tenant"], answer["score"]


def _stored(client: httpx.Client, state: str) -> set[Fact]:
    revisions = client.get("/v1/tenants/shop/history").json().get("revisions", [])
    versions = client.get("/v1/adapters/night").json().get("versions", [])
    with closing(sqlite3.connect(f"file:{state}/trustlora.db?mode=ro", uri=True)) as database:
        labels = database.execute("SELECT tenant, score FROM feedback").fetchall()
    return {
        *(("policy changes", r["revision"], r["policy"]["audit_rate"]) for r in revisions),
        *(("uploads", v["version"], v["digest"]) for v in versions),
        *(("labels", *label) for label in labels),
    }


def _until_gone(write: Callable[[httpx.Client], Fact], client: httpx.Client) -> list[Fact]:
    facts = []
    with suppress(httpx.TransportError):
        while True:
            facts.append(write(client))
    return facts


def _sigkill(model: Path, kills: int) -> str:
    writer, random = WriteContext(model), np.random.default_rng(0)
    acknowledged, lost = set[Fact](), set[Fact]()
    with tempfile.TemporaryDirectory() as state, ThreadPoolExecutor(3) as pool:
        for number in range(kills + 1):
            with running(model, "--state-dir", state) as server:
                stored = _stored(server.client, state)
                lost |= acknowledged - stored
                if number == kills:
                    break
                writes = writer.policy, writer.upload, writer.label
                loops = [pool.submit(_until_gone, write, server.client) for write in writes]
                time.sleep(random.uniform(0.05, 0.8))
                server.process.kill()
                acknowledged.update(fact for loop in loops for fact in loop.result())
    counts = dict(Counter(kind for kind, *_ in acknowledged))
    return (
        f"SIGKILL {kills} times, with a restart after each. Acknowledged: {counts}. Lost: "
        f"{len(lost)}. Stored, but cut off before the reply: {len(stored - acknowledged)}."
    )


def _sigterm(model: Path, callers: int = 32) -> str:
    def call(url: str) -> Counter:
        outcomes, image = Counter(), _noise(0)
        with httpx.Client(trust_env=False, timeout=60) as client:
            while True:
                try:
                    outcomes[client.post(url, content=image).status_code] += 1
                except httpx.ConnectError:
                    return outcomes
                except httpx.TransportError as error:
                    outcomes[type(error).__name__] += 1

    with tempfile.TemporaryDirectory() as state, ThreadPoolExecutor(callers) as pool:
        with running(model, "--state-dir", state) as server:
            calls = [pool.submit(call, server.url) for _ in range(callers)]
            time.sleep(3)
            server.process.terminate()
            outcomes = sum((own.result() for own in calls), Counter())
            code = server.process.wait()
        with running(model, "--state-dir", state) as server:
            totals = server.client.get("/v1/tenants/default/stats").json()["totals"]
    return (
        f"SIGTERM with {callers} callers, who go on until refused: {dict(outcomes)}. Exit {code}. "
        f"The service counted {totals['accepted'] + totals['rejected']} answers."
    )


def measure(model: Path, kills: int) -> Iterator[str]:
    yield _sigterm(model)
    yield _sigkill(model, kills)
