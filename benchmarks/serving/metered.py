"""The service, with gauges of the CPU time that its network and its decoding take.

    python -m benchmarks.serving.metered MODEL STATE_DIR FRONT_ENDS DECODER

It prints its address. The network runs in full, and is only timed. With the decoder `device`, each
distinct file is decoded once and then remembered. That stands in for a GPU's decoder, since
torchvision takes so long on a CPU that the rest of the service would hardly be under load.
"""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from prometheus_client import Gauge

from trustlora.cli.serve import listening
from trustlora.engine import inputs
from trustlora.settings import Settings

GAUGE = "benchmark_cpu_seconds"


def _timed(function: Callable, spent: list[float]) -> Callable:
    def timed(*arguments: object) -> object:
        begun = time.thread_time()
        try:
            return function(*arguments)
        finally:
            spent.append(time.thread_time() - begun)

    return timed


def _remembering(decode_jpegs: Callable) -> Callable:
    known: dict[tuple[int, bytes], torch.Tensor] = {}

    def decode(files: Sequence[bytes], *more: object) -> torch.Tensor:
        names = [(len(file), bytes(file[-32:])) for file in files]
        for name, file in zip(names, files, strict=True):
            if name not in known:
                (known[name],) = decode_jpegs([file], *more)
        return torch.stack([known[name] for name in names])

    return decode


def _decoder_threads() -> float:
    threads = (own for own in threading.enumerate() if own.name == "trustlora-decoder")
    return sum(time.clock_gettime(time.pthread_getcpuclockid(own.ident)) for own in threads)


def main(model: str, state_dir: str, front_ends: str, decoder: str) -> None:
    places = {"model": Path(model), "state_dir": Path(state_dir), "port": 0}
    with listening(Settings(**places, front_ends=front_ends, decoder=decoder)) as server:
        engine, network, decoding = server.service.runtime.engine, list[float](), list[float]()
        for runner in {id(own): own for own in engine.backbone.runners}.values():
            runner.merged = _timed(runner.merged, network)
            runner.per_row = _timed(runner.per_row, network)
        head = engine.executor._head
        head.outputs = _timed(head.outputs, network)
        inputs.decode_jpegs = _timed(_remembering(inputs.decode_jpegs), decoding)
        gauge = Gauge(GAUGE, "CPU time.", ["part"], registry=server.service.metrics.registry)
        gauge.labels("network").set_function(lambda: sum(network))
        gauge.labels("decoding").set_function(lambda: sum(decoding) + _decoder_threads())
        gauge.labels("all").set_function(time.process_time)
        server.serve_until_stopped(on_started=lambda: print(server.address, flush=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
