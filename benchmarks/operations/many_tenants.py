"""A hot swap, its rollback and the list of tenants, in a service with 10,000 of them.

    python -m benchmarks.operations.many_tenants [--policies 10] [--checkout OTHER]

It needs the `bench` extra and Linux. With --checkout it measures that checkout's service instead.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import httpx
from safetensors.numpy import load_file, save

from benchmarks.markdown import header, row
from benchmarks.serving.servers import OURS, started
from trustlora.model.manifest import read_manifest
from trustlora.settings import starter_folder

TENANTS = 10_000
ADAPTER = "/v1/adapters/semantic"


def _timed(client: httpx.Client, what: str, method: str, path: str, **content: Any) -> None:
    begun = time.perf_counter()
    reply = client.request(method, path, **content).raise_for_status()
    print(row(what, f"{time.perf_counter() - begun:.2f}", f"{len(reply.content) / 1000:,.0f}"))


def _upload(scale: float) -> dict[str, bytes]:
    folder = starter_folder() / read_manifest(starter_folder()).adapters["semantic"]
    tensors = load_file(folder / "adapter_model.safetensors")
    weights = save({name: tensor * scale for name, tensor in tensors.items()})
    return {"config": (folder / "adapter_config.json").read_bytes(), "weights": weights}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", type=int, default=10, help="How many are distinct.")
    parser.add_argument("--checkout", type=Path)
    options = parser.parse_args()
    limit = "--max-tenants", str(TENANTS)
    with started(OURS, starter_folder(), *limit, checkout=options.checkout) as server:
        client = server.client
        with server.awake():
            for number in range(1, TENANTS):
                policy = {"max_risk": 0.05 + 0.2 * (number % options.policies) / options.policies}
                client.put(f"/v1/tenants/t{number}", json=policy).raise_for_status()
            print(header("Call", "Seconds", "kB of reply"))
            for scale in (1.01, 1.02):
                _timed(client, "Hot swap", "PUT", ADAPTER, files=_upload(scale))
            _timed(client, "Rollback", "POST", f"{ADAPTER}/rollback")
            _timed(client, "The whole list", "GET", "/v1/tenants")
            _timed(client, "A page of 100", "GET", "/v1/tenants?limit=100")


if __name__ == "__main__":
    main()
