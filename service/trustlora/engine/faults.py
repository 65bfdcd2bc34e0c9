"""What an error from the device means for the work that follows it."""

import time

import torch

_OUT_OF_MEMORY = (
    *("out of memory", "can't allocate memory", "failed to allocate memory", "bad_alloc"),
    "_alloc_failed",
)
# These poison the process's CUDA context. Only a new process gets another.
_FATAL = (
    *("illegal memory access", "illegal instruction", "misaligned address", "device-side assert"),
    *("launch failure", "launch timed out", "uncorrectable ecc", "cuda error: unknown error"),
    "cublas_status_execution_failed",
)
_SECONDS_TO_DOUBLE = 60


def is_out_of_memory(error: object) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or _says(error, _OUT_OF_MEMORY)


def is_fatal(error: object) -> bool:
    return _says(error, _FATAL)


def _says(error: object, phrases: tuple[str, ...]) -> bool:
    """ONNX Runtime, cuBLAS and torch's CPU allocator tell their errors apart only in words."""
    return isinstance(error, Exception) and any(phrase in str(error).lower() for phrase in phrases)


class BatchLimit:
    """Halved when a batch does not fit in memory, and doubled each minute after that."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lowered: tuple[int, float] | None = None

    @property
    def size(self) -> int:
        if not (lowered := self._lowered):
            return self._most
        doublings = int((time.monotonic() - lowered[1]) / _SECONDS_TO_DOUBLE)
        return min(lowered[0] << min(doublings, 32), self._most)

    def lower(self, too_many: int) -> None:
        self._lowered = min(max(too_many // 2, 1), self.size), time.monotonic()
