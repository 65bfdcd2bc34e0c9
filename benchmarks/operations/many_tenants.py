"""A hot swap, its rollback and the list of tenants, in a service with 10,000 of them.

    python -m benchmarks.operations.many_tenants [--policies 10]

It needs the `bench` extra and Linux.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
from safetensors.numpy import load_file, save

from benchmarks.markdown import header, row
from benchmarks.serving.servers import running
from trustlora.model.manifest import read_manifest
from trustlora.settings import starter_folder
from trustlora.store.opening import open_database
from trustlora.store.tenants import Author, TenantStore
from trustlora.tenants.policy import Policy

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


def _add_tenants(file: Path, policies: int) -> None:
    """Writes them straight to the database, since a call for each would take minutes."""
    with open_database(file) as database, database.transaction():
        store = TenantStore(database)
        for number in range(1, TENANTS):
            policy = Policy(max_risk=0.05 + 0.2 * (number % policies) / policies)
            store.append(f"t{number}", policy.model_dump(), Author("create", "It was created."))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", type=int, default=10, help="How many are distinct.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as state:
        _add_tenants(Path(state, "trustlora.db"), options.policies)
        with running(starter_folder(), "--state-dir", state) as server:
            client = server.client
            print(header("Call", "Seconds", "kB of reply"))
            for scale in (1.01, 1.02):
                _timed(client, "Hot swap", "PUT", ADAPTER, files=_upload(scale))
            _timed(client, "Rollback", "POST", f"{ADAPTER}/rollback")
            _timed(client, "The whole list", "GET", "/v1/tenants")
            _timed(client, "A page of 100", "GET", "/v1/tenants?limit=100")


if __name__ == "__main__":
    main()
