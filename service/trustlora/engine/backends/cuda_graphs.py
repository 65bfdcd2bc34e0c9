"""CUDA graphs: a whole pass in one launch.

A graph reads fixed addresses. So a batch's pixels, weights and coefficients are first copied into
buffers that never move, and its outputs are copied out before the next replay.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trustlora.engine.banks import AdapterBank
from trustlora.engine.fast_network import FastNetwork, Outputs
from trustlora.engine.packed import PackedTensors
from trustlora.errors import Unavailable

Pass = Callable[[], Outputs]
Record = Callable[[Pass], Pass]
"""Captures a pass and returns its replay, which always returns the same tensors."""

_MOST_BANK_SHAPES = 8
# In earlier releases, the allocator of a process whose capture CUDA has refused can go on believing
# that it is under way, and abort later (github.com/pytorch/pytorch/pull/180395).
_FIRST_TORCH_THAT_RECOVERS = "2.14"


class BrokenCapture(Unavailable):
    """A failed capture, after which this process cannot safely use CUDA."""


def cuda_recorder() -> Record:
    """A `Record` that captures CUDA graphs, all in one memory pool."""
    pool = torch.cuda.graph_pool_handle()
    # cuBLAS keeps a workspace for each stream. On a stream that another recorder had used, it
    # would lie in that one's pool, and be freed with it.
    side, capture = torch.cuda.Stream(), torch.cuda.Stream()

    def record(run: Pass) -> Pass:
        # Libraries set themselves up on first use, which cannot be recorded.
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            run()
            run()
        torch.cuda.current_stream().wait_stream(side)
        graph, own_error = torch.cuda.CUDAGraph(), None
        try:
            with (
                torch.cuda.stream(torch.cuda.current_stream()),  # A failure does not restore it.
                torch.cuda.graph(graph, pool, capture, capture_error_mode="thread_local"),
            ):
                try:
                    outputs = run()
                except Exception as error:
                    own_error = id(error)  # A reference would keep the graph alive in a cycle.
                    raise
        except Exception as error:
            # The pass's own error, such as a lack of memory, gets here if the capture ended well.
            if id(error) == own_error or torch.__version__ >= _FIRST_TORCH_THAT_RECOVERS:
                raise
            raise BrokenCapture(
                f"A CUDA graph could not be captured, and torch {torch.__version__} cannot go on "
                f"safely. Pass --no-cuda-graphs, or upgrade it to {_FIRST_TORCH_THAT_RECOVERS}."
            ) from error

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay

    return record


@dataclass
class _Slot:
    """Fixed buffers for some weights, and the graphs that read them, by batch size."""

    weights: PackedTensors
    run: Callable[[int], Outputs]
    graphs: dict[int, Pass] = field(default_factory=dict)
    holds: Callable[[], PackedTensors | None] = lambda: None


class GraphRunner:
    """A `Runner` that records a graph for each of `sizes` on first use, and then replays it."""

    def __init__(self, network: FastNetwork, sizes: Sequence[int], record: Record) -> None:
        self.network = network
        self._sizes = sizes
        self._record = record
        shape = (max(sizes), network.size, network.size, 3)
        # No closure holds `self`, or a garbage collection could destroy graphs during a capture.
        self._pixels = pixels = torch.zeros(shape, dtype=torch.uint8, device=network.device)
        fixed = network.blank(network.base.views)
        self._merged = _Slot(fixed, lambda size: network(pixels[:size], fixed.views, {}))
        self._per_row: OrderedDict[object, tuple[_Slot, Tensor]] = OrderedDict()

    def merged(self, pixels: Tensor, weights: PackedTensors) -> Outputs:
        return self._replay(self._merged, pixels, weights)

    def per_row(self, pixels: Tensor, bank: AdapterBank, coefficients: Tensor) -> Outputs:
        # By shape, so that a hot swap for an adapter of the same ranks records nothing new.
        shape = tuple(bank.ranks.items())
        if shape not in self._per_row:
            self._per_row[shape] = self._slot_for(bank)
        self._per_row.move_to_end(shape)
        slot, rows = self._per_row[shape]
        if len(self._per_row) > _MOST_BANK_SHAPES:
            self._per_row.popitem(last=False)
        rows[: len(pixels)].copy_(coefficients)
        return self._replay(slot, pixels, bank.factors)

    def for_another_thread(self) -> "GraphRunner":
        raise RuntimeError("One thread makes all CUDA calls.")

    def _slot_for(self, bank: AdapterBank) -> tuple[_Slot, Tensor]:
        network, pixels, fixed = self.network, self._pixels, bank.copy(self.network)
        rows = torch.zeros(len(self._pixels), len(bank.digests), device=network.device)

        def run(size: int) -> Outputs:
            return network(pixels[:size], network.base.views, fixed.branches(rows[:size]))

        return _Slot(fixed.factors, run), rows

    def _replay(self, slot: _Slot, pixels: Tensor, weights: PackedTensors) -> Outputs:
        if slot.holds() is not weights:
            slot.weights.flat.copy_(weights.flat)
            slot.holds = weakref.ref(weights)
        count = len(pixels)
        self._pixels[:count].copy_(pixels)
        size = next(size for size in self._sizes if size >= count)
        if size not in slot.graphs:
            slot.graphs[size] = self._record(lambda: slot.run(size))
        return tuple(output[:count].clone() for output in slot.graphs[size]())
