"""How many batches a device runs side by side."""

from dataclasses import dataclass
from typing import Self

import torch

_MOST_CPU_LANES = 2


@dataclass(frozen=True)
class Lanes:
    """The scheduler's threads, each of which runs one batch at a time.

    On CUDA one thread makes every call, and launches a batch while the one before it runs. On a
    CPU two batches on a core each finish sooner than they would in turn on both, and neither
    stalls when the decoder takes a core. A CPU's batch is long, so during a flood one more thread,
    the express lane, serves quiet tenants at once.
    """

    count: int
    """Without the express lane, whose number this is."""
    threads: int
    """torch's, which the lanes divide."""
    overlaps: bool
    """Whether a launch returns before its batch is done."""

    @classmethod
    def of(cls, device: torch.device) -> Self:
        threads, on_cpu = torch.get_num_threads(), device.type == "cpu"
        return cls(min(threads, _MOST_CPU_LANES) if on_cpu else 1, threads, not on_cpu)

    @property
    def count_with_express(self) -> int:
        return self.count + (not self.overlaps)

    @property
    def threads_each(self) -> int:
        return self.threads // self.count
