"""Runs a pass with ONNX Runtime, on torch's own memory."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trustlora.engine.backends import onnx_export
from trustlora.engine.backends.onnx_sessions import open_session
from trustlora.engine.banks import AdapterBank
from trustlora.engine.fast_network import FastNetwork, Outputs
from trustlora.engine.packed import PackedTensors

_TYPES = {torch.uint8: np.uint8, torch.float16: np.float16, torch.float32: np.float32}


class _Session:
    def __init__(self, graph: bytes, network: FastNetwork, threads: int) -> None:
        self._session = open_session(graph, network.device, threads)
        # The exporter drops the weights of a layer that the network never calls.
        self._inputs = [given.name for given in self._session.get_inputs()]
        self._shapes = onnx_export.output_shapes(network)
        self._place = network.device.type, network.device.index or 0

    def run(self, pixels: Tensor, weights: Mapping[str, Tensor], count: int) -> Outputs:
        """The outputs for the first `count` images. Any others are padding."""
        given = {onnx_export.PIXELS: pixels, **weights}
        inputs = {name: given[name].contiguous() for name in self._inputs}
        binding, outputs = self._session.io_binding(), []
        for name, tensor in inputs.items():
            binding.bind_input(name, *self._describe(tensor))
        for name, shape in self._shapes.items():
            outputs.append(torch.empty(len(pixels), *shape, device=pixels.device))
            binding.bind_output(name, *self._describe(outputs[-1]))
        if pixels.is_cuda:
            # ONNX Runtime has a stream of its own, and would read what a merge is still writing.
            torch.cuda.current_stream().synchronize()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return tuple(output[:count] for output in outputs)

    def _describe(self, tensor: Tensor) -> tuple[Any, ...]:
        return *self._place, _TYPES[tensor.dtype], tuple(tensor.shape), tensor.data_ptr()


class OnnxRunner:
    """A `Runner` on ONNX Runtime, with one session for merged passes and one for unmerged."""

    def __init__(self, network: FastNetwork, threads: int, sizes: Sequence[int] = ()) -> None:
        """Exports the network. With `sizes`, each batch is padded up to one of them."""
        self.network = network
        self._threads = threads
        self._sizes = sizes
        self.merged_graph = onnx_export.export_merged(network)
        self._merged = _Session(self.merged_graph, network, threads)

    def merged(self, pixels: Tensor, weights: PackedTensors) -> Outputs:
        return self._merged.run(self._padded(pixels), weights.views, len(pixels))

    def per_row(self, pixels: Tensor, bank: AdapterBank, coefficients: Tensor) -> Outputs:
        rows = self._padded(coefficients)
        branches = bank.branches(rows)
        for name in self.network.base.views.keys() - branches.keys():
            branches[name] = onnx_export.idle_branch(self.network.base.views[name], len(rows))
        inputs = onnx_export.branch_inputs(branches)
        return self._per_row.run(self._padded(pixels), inputs, len(pixels))

    def for_another_thread(self) -> "OnnxRunner":
        return self

    @cached_property
    def _per_row(self) -> _Session:
        """The unmerged session, made on first use, since this back end may lose to another."""
        return _Session(onnx_export.export_per_row(self.network), self.network, self._threads)

    def _padded(self, rows: Tensor) -> Tensor:
        size = next((size for size in self._sizes if size >= len(rows)), len(rows))
        if size == len(rows):
            return rows
        return torch.cat([rows, rows.new_zeros(size - len(rows), *rows.shape[1:])])
