"""Runs the `trustlora` command as a user would."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

_COMMAND = (sys.executable, "-m", "trustlora")


@dataclass(frozen=True)
class PassCost:
    seconds: float
    peak_mib: float


def run(*arguments: object) -> PassCost:
    begun = time.monotonic()
    process = subprocess.Popen([*_COMMAND, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"trustlora {arguments[0]} failed.")
    return PassCost(time.monotonic() - begun, usage.ru_maxrss / 1024)


@contextmanager
def serving(model: Path) -> Iterator[httpx.Client]:
    with tempfile.TemporaryDirectory() as state:
        command = [*_COMMAND, "serve", "--model", str(model), "--state-dir", state, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                url = next(found[0] for line in process.stdout if (found := _address(line)))
                with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
                    yield client
            finally:
                process.terminate()


def predict(client: httpx.Client, images: list[bytes], tenant: str = "default") -> list[dict]:
    results = []
    for start in range(0, len(images), 16):
        files = [("file", image) for image in images[start : start + 16]]
        response = client.post("/v1/predict", files=files, headers={"X-Tenant": tenant})
        results += response.raise_for_status().json()["results"]
    return results


def link(folder: Path, images: Iterable[Path]) -> None:
    """Lays images out under `folder` in their class folders, without copying them."""
    for image in images:
        target = folder / image.parent.name / image.name
        target.parent.mkdir(parents=True, exist_ok=True)
        if not target.is_symlink():
            target.symlink_to(image.resolve())


def _address(line: str) -> re.Match[str] | None:
    return re.search(r"http://127\.0\.0\.1:\d+", line)
