"""Runs images in int8 on a CPU, with ONNX Runtime.

Each image has a pass of its own, on one constant base with its mix's adapters beside it. So its
outputs are the same in any batch, and a new α needs no merge, no memory and no session.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trustlora.engine.backends import int8_export, onnx_export
from trustlora.engine.backends.onnx_sessions import open_session, why_unusable
from trustlora.engine.banks import Ranks
from trustlora.engine.fast_network import Branch, FastNetwork, Outputs
from trustlora.lora.adapter import Adapter, Factors
from trustlora.lora.mix import Mix
from trustlora.model.network import Network

_CPU = torch.device("cpu")
_MOST_BYTES = 128 << 20


class _Bank(NamedTuple):
    """One mix's adapters as the graph's inputs, less their coefficients."""

    factors: dict[str, Any]
    coefficient_inputs: dict[Ranks, list[str]]
    """By each adapter's rank at their layers. Most layers share one pattern."""
    size: int
    idle_bindings: defaultdict[Any, SimpleQueue["_Binding"]]
    """By session."""

    @contextmanager
    def binding(self, session: Any) -> Iterator["_Binding"]:
        """Lends a binding that no other thread is using."""
        idle = self.idle_bindings[session]
        try:
            binding = idle.get_nowait()
        except Empty:
            binding = _Binding(session, self.factors, self.coefficient_inputs)
        yield binding
        idle.put(binding)


class _Binding:
    """A bank's inputs, bound to a session once.

    There are three for each layer. To pass them all with every image would take a twentieth of a
    small network's time, and hold the interpreter meanwhile.
    """

    def __init__(
        self, session: Any, factors: dict[str, Any], coefficient_inputs: dict[Ranks, list[str]]
    ) -> None:
        self._session, self._binding = session, session.io_binding()
        for name, factor in factors.items():
            self._binding.bind_cpu_input(name, factor)
        # ONNX Runtime reads these where they are, so a new α only overwrites them.
        self._rows = {r: np.zeros((1, sum(r) or 1), np.float32) for r in coefficient_inputs}
        for ranks, names in coefficient_inputs.items():
            for name in names:
                self._binding.bind_input(name, *_describe(self._rows[ranks]))

    def run(self, image: NDArray[np.uint8], mix: Mix, outputs: dict[str, Any]) -> None:
        """Fills `outputs` for one image."""
        for ranks, row in self._rows.items():
            if any(ranks):
                row[0] = np.repeat([weight for _, weight in mix.parts], ranks)
        # A copy, or an idle binding would keep the whole batch in memory.
        self._binding.bind_cpu_input(onnx_export.PIXELS, image.copy())
        for name, output in outputs.items():
            self._binding.bind_output(name, *_describe(output))
        self._session.run_with_iobinding(self._binding)


def _describe(array: NDArray[np.float32]) -> tuple[Any, ...]:
    return "cpu", 0, np.float32, array.shape, array.ctypes.data


class Int8Runner:
    """One backbone in int8, for any number of threads."""

    def __init__(self, network: Network, threads: int) -> None:
        fast = FastNetwork(network, torch.float32, torch.contiguous_format)
        self._idle = {name: onnx_export.idle_branch(w, 1) for name, w in fast.base.views.items()}
        self._quantised = {
            n for n in self._idle if int8_export.is_quantised(fast.backbone.layer(n))
        }
        self._scales, self._shapes = fast.scales, onnx_export.output_shapes(fast)
        graph = int8_export.export_int8(fast)
        self._sessions = {count: open_session(graph, _CPU, count) for count in {1, threads}}
        # The exporter drops the factors of a layer that the network never calls.
        self._inputs = {given.name for given in self._sessions[1].get_inputs()}
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "trustlora-int8")
        self._banks: OrderedDict[tuple[str, ...], _Bank] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, pixels: Tensor, mixes: Sequence[Mix]) -> Outputs:
        """The outputs for 8-bit pixels `(n, size, size, 3)`, on as many threads as torch has."""
        threads, images = torch.get_num_threads(), pixels.numpy()
        session = self._sessions.get(threads if len(mixes) == 1 else 1, self._sessions[1])
        outputs = {n: np.empty((len(mixes), *own), np.float32) for n, own in self._shapes.items()}

        def run_some(places: NDArray[np.int64]) -> None:
            for place in places:
                bank = self._bank([adapter for adapter, _ in mixes[place].parts])
                rows = {name: output[place, None] for name, output in outputs.items()}
                with bank.binding(session) as binding:
                    binding.run(images[place, None], mixes[place], rows)

        first, *others = np.array_split(np.arange(len(mixes)), min(threads, len(mixes)))
        beside = self._pool.map(run_some, others)
        run_some(first)
        list(beside)
        return tuple(map(torch.from_numpy, outputs.values()))

    def _bank(self, adapters: list[Adapter]) -> _Bank:
        """The least recently used banks leave first. A hot swap has another key."""
        key = tuple(adapter.digest for adapter in adapters)
        with self._lock:
            if key not in self._banks:
                self._banks[key] = self._new_bank(adapters)
                while sum(bank.size for bank in [*self._banks.values()][:-1]) > _MOST_BYTES:
                    self._banks.popitem(last=False)
            self._banks.move_to_end(key)
            return self._banks[key]

    def _new_bank(self, adapters: list[Adapter]) -> _Bank:
        factors, by_ranks = dict[str, Any](), dict[Ranks, list[str]]()
        for layer, branch in self._idle.items():
            if f"{layer}.c" not in self._inputs:
                continue
            pairs = [adapter.factors.get(layer) for adapter in adapters]
            if present := [pair for pair in pairs if pair]:
                joined = Factors.side_by_side(present)
                scale = self._scales.get(layer, torch.ones(1))
                branch = Branch(joined.a, joined.b * scale[:, None], branch.c)
            a, b, _ = int8_export.as_inputs(branch, quantised=layer in self._quantised)
            factors |= {f"{layer}.a": a.contiguous().numpy(), f"{layer}.b": b.contiguous().numpy()}
            ranks = tuple(pair.rank if pair else 0 for pair in pairs)
            by_ranks.setdefault(ranks, []).append(f"{layer}.c")
        size = sum(array.nbytes for array in factors.values())
        return _Bank(factors, by_ranks, size, defaultdict(SimpleQueue))


def is_convolutional(network: Network) -> bool:
    """Whether under half of a backbone's adaptable weights are in plain linear layers."""
    layers = [network.backbone.layer(name) for name in network.backbone.layers]
    linear = sum(layer.weight.numel() for layer in layers if int8_export.is_quantised(layer))
    return 2 * linear < sum(layer.weight.numel() for layer in layers)


def why_unsuited(network: Network) -> str | None:
    """Why a network cannot run in int8 on this machine's CPU, or None if it is worth trying."""
    if is_convolutional(network):
        return "most of this backbone's weights are in convolutions, which it does not speed up."
    if problem := why_unusable(_CPU):
        return problem
    return "ONNX Runtime's products saturate on this processor." if _products_saturate() else None


class _Product(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._constants = int8_export.quantise(weight)

    def forward(self, rows: Tensor) -> Tensor:
        return int8_export.QuantisedProduct.apply(rows, *self._constants)


@cache
def _products_saturate() -> bool:
    """Whether the kernel pairs inputs otherwise than `quantise` allows for."""
    weight = torch.tensor([[1.0, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 0, 1]]).tile(16, 16)
    ones = torch.ones_like(weight)
    graph = onnx_export.trace(_Product(weight), {"rows": ones}, ["sums"], {})
    (sums,) = open_session(graph, _CPU, 1).run(None, {"rows": ones.numpy()})
    return not np.allclose(sums, ones @ weight.T, rtol=1e-4)
