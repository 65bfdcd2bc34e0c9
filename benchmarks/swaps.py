"""Shows whether a running service's memory levels off under hot swaps and refused uploads.

    python benchmarks/swaps.py adapters/semantic [--url http://127.0.0.1:8000]

It uploads 200 variants of that adapter as `benchmark`, and deletes them afterwards. Linux only.
"""

import argparse
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file, save

ROUTE = "/v1/adapters/benchmark"


def resident_mib(client: httpx.Client) -> float:
    families = text_string_to_metric_families(client.get("/metrics").text)
    memory = next(family for family in families if family.name == "process_resident_memory_bytes")
    return memory.samples[0].value / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    options = parser.parse_args()
    config = (options.adapter / "adapter_config.json").read_bytes()
    tensors = load_file(options.adapter / "adapter_model.safetensors")

    with httpx.Client(base_url=options.url, timeout=60) as client:

        def upload(scale: float) -> httpx.Response:
            weights = save({name: tensor * scale for name, tensor in tensors.items()})
            return client.put(ROUTE, files={"config": config, "weights": weights})

        print(f"At the start: {resident_mib(client):,.0f} MiB")
        for swap in range(1, 201):
            upload(1 + swap / 1000).raise_for_status()
            if swap % 2 == 0 and upload(float("nan")).status_code != 422:
                raise SystemExit("A non-finite adapter was not refused.")
            if swap % 50 == 0:
                print(f"{swap} swaps, {swap // 2} refusals: {resident_mib(client):,.0f} MiB")
        client.delete(ROUTE).raise_for_status()


if __name__ == "__main__":
    main()
