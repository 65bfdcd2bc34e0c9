"""Errors from the device, and how a batch recovers from them."""

import logging
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from trustlora.engine.backends.cuda_graphs import BrokenCapture
from trustlora.engine.cache import WeightCache
from trustlora.engine.inputs import Image
from trustlora.engine.jobs import Results, are_finite
from trustlora.errors import Unavailable
from trustlora.lora.mix import Mix
from trustlora.monitoring.metrics import Metrics

_OUT_OF_MEMORY = (
    *("out of memory", "can't allocate memory", "failed to allocate memory", "bad_alloc"),
    "_alloc_failed",
)
# These poison the process's CUDA context. Only a new process gets another.
_FATAL = (
    *("illegal memory access", "illegal instruction", "misaligned address", "hardware stack error"),
    *("launch failure", "launch timed out", "uncorrectable ecc", "cuda error: unknown error"),
    *("global/shared address space", "invalid program counter", "invalid access of peer gpu"),
    *("tensor memory not completely freed", "cublas_status_execution_failed"),
    # In full, since torch ends any CUDA error with a line about "device-side assertions".
    "device-side assert triggered",
)
_SECONDS_TO_DOUBLE = 60
_NO_MEMORY = "The device has no memory even for one image. Lower --cache-bytes, or give it more."

_Value = TypeVar("_Value")

_log = logging.getLogger(__name__)


def is_out_of_memory(error: object) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or _says(error, _OUT_OF_MEMORY)


def is_fatal(error: object) -> bool:
    return isinstance(error, BrokenCapture) or _says(error, _FATAL)


def _says(error: object, phrases: tuple[str, ...]) -> bool:
    """ONNX Runtime, cuBLAS and torch's CPU allocator tell their errors apart only in words."""
    return isinstance(error, Exception) and any(phrase in str(error).lower() for phrase in phrases)


class RecoveringExecutor(ABC):
    """The base of every executor: it runs a batch again in halves where that may help.

    That is so when the batch does not fit in memory, and when it fails or overflows with several
    mixes in it, since one mix's fault must not be the others'. A subclass writes `_launch`.
    """

    is_preemptible = False

    def __init__(self, batch_size: int, cache: WeightCache, metrics: Metrics) -> None:
        self._most = batch_size
        self._lowered = batch_size, 0.0
        """The size after the last batch that did not fit, and the time of that."""
        self.cache = cache
        self._metrics = metrics

    @property
    def batch_size(self) -> int:
        """Halved when a batch does not fit in memory, and doubled each minute after that."""
        size, since = self._lowered
        doublings = int((time.monotonic() - since) / _SECONDS_TO_DOUBLE)
        return min(size << min(doublings, 32), self._most)

    def launch(
        self, mixes: Sequence[Mix], images: Sequence[Image], lane: int = 0, last_try: bool = False
    ) -> Callable[[], Results]:
        """Starts a batch, and returns a function that waits for it. Neither raises."""
        wait = _caught(lambda: self._launch(mixes, images, lane))

        def finish() -> Results:
            outcome = wait if isinstance(wait, Exception) else _caught(wait)
            if is_fatal(outcome):
                return _as_results(outcome, len(images))
            if is_out_of_memory(outcome):
                if last_try:
                    return _as_results(Unavailable(_NO_MEMORY), 1)
                self._make_room(len(images))
                if len(images) == 1:
                    return self.launch(mixes, images, lane, last_try=True)()
            elif len({mix.id for mix in mixes}) == 1 or _is_sound(outcome):
                return _as_results(outcome, len(images))
            halves = slice(len(images) // 2), slice(len(images) // 2, None)
            return Results.concatenate([self.launch(mixes[h], images[h], lane)() for h in halves])

        return finish

    @abstractmethod
    def _launch(
        self, mixes: Sequence[Mix], images: Sequence[Image], lane: int
    ) -> Callable[[], Results]:
        """As `launch`, but either may raise."""

    def _make_room(self, too_many: int) -> None:
        _log.warning("A batch of %d did not fit in memory, and is run in less.", too_many)
        self._metrics.out_of_memory.inc()
        self._lowered = min(max(too_many // 2, 1), self.batch_size), time.monotonic()
        if too_many == 1:
            self.cache.clear()


def _caught(function: Callable[[], _Value]) -> _Value | Exception:
    try:
        return function()
    except Exception as error:  # The callers get the error, and the scheduler goes on.
        traceback.clear_frames(error.__traceback__)  # They hold the batch's tensors.
        return error


def _is_sound(outcome: Results | Exception) -> bool:
    return isinstance(outcome, Results) and are_finite(outcome.arrays)


def _as_results(outcome: Results | Exception, size: int) -> Results:
    if isinstance(outcome, Results):
        return outcome
    return Results(size, (), dict.fromkeys(range(size), outcome))
