"""Moves batches to and from the device. On CUDA, copies overlap the batch before."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trustlora.decision.arrays import Floats
from trustlora.engine.fast_network import Outputs


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(self, rows: Sequence[NDArray[Any]] | NDArray[Any]) -> Tensor:
        """Stacked. torch keeps a pinned block until the copy from it has ended."""
        kind = torch.uint8 if rows[0].dtype == np.uint8 else torch.float32
        host = torch.empty(len(rows), *rows[0].shape, dtype=kind, pin_memory=self._side is not None)
        np.stack(list(rows), out=host.numpy())
        return host.to(self.device, non_blocking=True)

    def beside_the_last_batch(self, make: Callable[[], Tensor]) -> Tensor:
        """`make` runs on a stream of its own, which later work waits for."""
        if self._side is None:
            return make()
        main = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._side):
            made = make()
        main.wait_stream(self._side)
        made.record_stream(main)
        return made

    def download(self, outputs: Sequence[Outputs]) -> Callable[[], tuple[Floats, ...]]:
        """Starts the copy, and returns a function that waits for it."""
        copies = [
            torch.cat(column).to("cpu", non_blocking=True) for column in zip(*outputs, strict=True)
        ]
        done = torch.cuda.current_stream(self.device).record_event() if self._side else None

        def wait() -> tuple[Floats, ...]:
            if done is not None:
                done.synchronize()
            return tuple(copy.numpy() for copy in copies)

        return wait
