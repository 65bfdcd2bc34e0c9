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
        head = network.head
        self._widths = head.out_features, head.in_features + len(head.own_scores)
        self._place = network.device.type, network.device.index or 0

    def run(self, pixels: Tensor, weights: Mapping[str, Tensor]) -> Outputs:
        given = {onnx_export.PIXELS: pixels, **weights}
        inputs = {name: given[name].contiguous() for name in self._inputs}
        logits, features = (torch.empty(len(pixels), w, device=pixels.device) for w in self._widths)
        binding = self._session.io_binding()
        for name, tensor in inputs.items():
            binding.bind_input(name, *self._describe(tensor))
        binding.bind_output(onnx_export.LOGITS, *self._describe(logits))
        binding.bind_output(onnx_export.FEATURES, *self._describe(features))
        if pixels.is_cuda:
            # ONNX Runtime has a stream of its own, and would read what a merge is still writing.
            torch.cuda.current_stream().synchronize()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return logits, features

    def _describe(self, tensor: Tensor) -> tuple[Any, ...]:
        return *self._place, _TYPES[tensor.dtype], tuple(tensor.shape), tensor.data_ptr()


class OnnxRunner:
    def __init__(self, network: FastNetwork, threads: int, sizes: Sequence[int] = ()) -> None:
        """With `sizes`, each batch is padded up to one of them."""
        self.network = network
        self._threads = threads
        self._sizes = sizes
        self._merged = _Session(onnx_export.export_merged(network), network, threads)

    def merged(self, pixels: Tensor, weights: PackedTensors) -> Outputs:
        logits, features = self._merged.run(self._padded(pixels), weights.views)
        return logits[: len(pixels)], features[: len(pixels)]

    def per_row(self, pixels: Tensor, bank: AdapterBank, coefficients: Tensor) -> Outputs:
        rows = self._padded(coefficients)
        branches = bank.branches(rows)
        for name in self.network.base.views.keys() - branches.keys():
            branches[name] = onnx_export.idle_branch(self.network.base.views[name], len(rows))
        logits, features = self._per_row.run(
            self._padded(pixels), onnx_export.branch_inputs(branches)
        )
        return logits[: len(pixels)], features[: len(pixels)]

    def for_another_thread(self) -> "OnnxRunner":
        return self

    @cached_property
    def _per_row(self) -> _Session:
        """Not made at once, since this back end may lose to another and be dropped."""
        return _Session(onnx_export.export_per_row(self.network), self.network, self._threads)

    def _padded(self, rows: Tensor) -> Tensor:
        size = next((size for size in self._sizes if size >= len(rows)), len(rows))
        if size == len(rows):
            return rows
        return torch.cat([rows, rows.new_zeros(size - len(rows), *rows.shape[1:])])
