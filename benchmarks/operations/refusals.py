"""How quickly bad requests are refused, with the address space capped at 2 GiB above idle."""

import http.client
import io
import itertools
import resource
import select
import socket
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.markdown import header, row
from benchmarks.serving.servers import running
from trustlora.settings import MIB

CAP = 2048 * MIB
JSON = "application/json"


def _requests() -> Iterator[tuple[str, str, str, int | None, Iterable[bytes]]]:
    """Title, method and path, type, declared length, and the body's parts."""
    predict, zeros = "POST /v1/predict", bytes(MIB)
    yield "8 GiB, declared", predict, "image/jpeg", 8192 * MIB, itertools.repeat(zeros)
    endless = itertools.repeat(b"%x\r\n%s\r\n" % (MIB, zeros))
    yield "An endless image", predict, "image/jpeg", None, endless
    yield "Endless JSON", predict, JSON, None, endless
    Image.new("1", (40_000, 40_000)).save(bomb := io.BytesIO(), "PNG")
    yield "A PNG of 1.6 billion pixels", predict, "image/png", bomb.tell(), [bomb.getvalue()]
    words = b'{"images":["' + b"ab " * (40 * MIB) + b'"]}'
    yield "120 MiB of short words as base64", predict, JSON, len(words), [words]
    for route, depth in (
        (predict, 50_000_000),
        ("POST /v2/models/default/infer", 50_000_000),
        ("POST /v1/feedback", 400_000),
        ("PUT /v1/tenants/default", 400_000),
    ):
        body = b'{"a":' + b"[" * depth + b"]" * depth + b"}"
        yield f"JSON {depth:,} deep, to `{route.split()[1]}`", route, JSON, len(body), [body]


def _status(port: int, route: str, kind: str, length: int | None, parts: Iterable[bytes]) -> int:
    """Unlike most clients, it stops sending once there is a reply."""
    framing = f"Content-Length: {length}" if length else "Transfer-Encoding: chunked"
    head = f"{route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\n{framing}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(head.encode())
        for part in parts:
            if select.select([connection], [], [], 0)[0]:
                break
            connection.sendall(part)
        (reply := http.client.HTTPResponse(connection)).begin()
        return reply.status


def measure(model: Path, photo: bytes) -> Iterator[str]:
    with running(model) as server:
        process, client = psutil.Process(server.process.pid), server.client
        client.post("/v1/predict", content=photo).raise_for_status()
        process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + CAP,) * 2)
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Forgets the start's peak.
        idle = server.peak_mib()
        yield header("Request", "Status", "Refused after")
        for title, *request in _requests():
            begun = time.perf_counter()
            status = _status(client.base_url.port, *request)
            yield row(title, status, f"{1000 * (time.perf_counter() - begun):.0f} ms")
        after = client.post("/v1/predict", content=photo).status_code
        yield f"\nPeak: {server.peak_mib() - idle:.0f} MiB above idle. Then a photo got {after}."
