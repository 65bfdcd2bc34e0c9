"""Servers in processes of their own. All but the one being measured are kept stopped."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import torch

from benchmarks.serving.load import alpha_of
from trustlora.engine.cpu import has_bfloat16

OURS = "trustlora"
# The peers get half precision wherever the hardware has it, as the service would.
_HALF = ["--half"] * (torch.cuda.is_available() or has_bfloat16())
MERGED, PEFT = "LitServe, one merged model", "LitServe with PEFT"
MERGED_FLOAT32 = f"{MERGED}, in float32" if _HALF else MERGED
PEERS = {
    MERGED: ["merged", *_HALF],
    MERGED_FLOAT32: ["merged"],
    PEFT: ["peft", *_HALF],
    "FastAPI, one merged model": ["fastapi", *_HALF],
}


@dataclass
class Server:
    process: subprocess.Popen
    client: httpx.Client
    url: str

    @contextmanager
    def awake(self) -> Iterator[None]:
        os.killpg(self.process.pid, signal.SIGCONT)
        try:
            yield
        finally:
            os.killpg(self.process.pid, signal.SIGSTOP)

    def peak_mib(self) -> float:
        """Each process's largest resident size, with libraries counted for the first alone."""
        parent, kib = psutil.Process(self.process.pid), 0
        shared = []
        for process in (parent, *parent.children(recursive=True)):
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            fields = {
                name: rest.split() for name, _, rest in (line.partition(":") for line in lines)
            }
            shared.append(int(fields["RssFile"][0]))
            kib += int(fields["VmHWM"][0]) - shared[-1]
        return (kib + max(shared)) / 1024

    def add_tenants(self, count: int) -> None:
        for tenant in range(count):
            policy = {"alpha": alpha_of(tenant), "threshold": 0.5}
            self.client.put(f"/v1/tenants/t{tenant}", json=policy).raise_for_status()


@contextmanager
def started(
    name: str, model: Path, *options: str, checkout: Path | None = None
) -> Iterator[Server]:
    """A server, ready and then stopped. The service can be that of another `checkout`."""
    source = {"PYTHONPATH": str(checkout.resolve() / "service")} if checkout else {}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with tempfile.TemporaryDirectory() as state:
        if name == OURS:
            command = ["trustlora", "serve", "--model", model, "--port", port, "--state-dir", state]
            health, route = "/readyz", "/v1/predict"
        else:
            command = ["benchmarks.serving.peers", PEERS[name][0], model, port, *PEERS[name][1:]]
            health, route = "/health", "/predict"
        address = f"http://127.0.0.1:{port}"
        with (
            subprocess.Popen(
                [sys.executable, "-m", *command, *options],
                stdout=subprocess.DEVNULL,
                env=os.environ | source,
                start_new_session=True,
            ) as process,
            httpx.Client(base_url=address, timeout=600, trust_env=False) as client,
        ):
            try:
                while not _is_ready(client, health):
                    if process.poll() is not None:
                        raise SystemExit(f"{name} did not start.")
                    time.sleep(0.5)
                os.killpg(process.pid, signal.SIGSTOP)
                yield Server(process, client, address + route)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def running(model: Path, *options: str) -> Iterator[Server]:
    """The service alone, and awake."""
    with started(OURS, model, *options) as server:
        os.killpg(server.process.pid, signal.SIGCONT)
        yield server


def _is_ready(client: httpx.Client, path: str) -> bool:
    try:
        return client.get(path).is_success
    except httpx.TransportError:
        return False
