"""The time from sending a change to one replica until the other serves it."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import numpy as np

from benchmarks.markdown import header, row
from benchmarks.operations.kills import WriteContext
from benchmarks.serving.load import alpha_of
from benchmarks.serving.servers import running

ROUNDS = 50
Served = Callable[[httpx.Client], bool]


def measure(model: Path, database_url: str) -> Iterator[str]:
    writer = WriteContext(model)

    def policy(client: httpx.Client, number: int) -> Served:
        policy = {"alpha": alpha_of(number), "threshold": 0.5}
        revision = client.put("/v1/tenants/shop", json=policy).json()["revision"]
        return lambda other: other.get("/v1/tenants/shop").json().get("revision") == revision

    def upload(client: httpx.Client, _: int) -> Served:
        *_, digest = writer.upload(client)
        return lambda other: other.get("/v1/adapters/night").json().get("digest") == digest

    def key(client: httpx.Client, _: int) -> Served:
        issued = client.post("/v1/tenants/default/keys", json={"scope": "predict"}).json()
        headers = {"Authorization": f"Bearer {issued['key']}"}
        return lambda other: other.get("/v1/whoami", headers=headers).is_success

    options = "--database-url", database_url
    with running(model, *options) as first, running(model, *options) as second:
        yield header("Change", "Served by the other: median", "Longest", "Already at the reply")
        for title, change in (("A policy", policy), ("An upload", upload), ("A key", key)):
            times, at_once = [], 0
            for number in range(ROUNDS):
                time.sleep(np.random.default_rng(number).uniform(0, 0.1))
                begun = time.perf_counter()
                is_served = change(first.client, number)
                at_once += (served := is_served(second.client))
                while not served:
                    served = is_served(second.client)
                times.append(1000 * (time.perf_counter() - begun))
            figures = f"{np.median(times):.0f} ms", f"{max(times):.0f} ms"
            yield row(title, *figures, f"{at_once} of {ROUNDS}")
