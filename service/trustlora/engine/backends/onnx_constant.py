"""One mix's merged weights as the constants of an ONNX Runtime session, on a CPU.

The runtime can then lay the kernels out in blocks, and fuse each convolution with the sum and the
activation after it. It does neither for weights that are inputs.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trustlora.engine import cpu
from trustlora.engine.backends.onnx_export import PIXELS
from trustlora.engine.backends.onnx_sessions import open_session
from trustlora.engine.fast_network import Outputs
from trustlora.engine.packed import PackedTensors


class ConstantWeights:
    """A session with its own copy of one mix's weights, for any number of threads."""

    def __init__(self, session: Any) -> None:
        self._session = session

    def __del__(self) -> None:
        # Its many small blocks would stay in the heap, where merged weights cannot use them.
        del self._session
        cpu.return_freed_memory()

    def run(self, pixels: Tensor) -> Outputs:
        # A pass for each image is as quick as one for all, and takes less memory.
        rows = [self._session.run(None, {PIXELS: image[None]}) for image in pixels.numpy()]
        return tuple(torch.from_numpy(np.concatenate(parts)) for parts in zip(*rows, strict=True))


class ConstantGraph:
    """A float32 network's graph, with a placeholder for each adaptable weight."""

    def __init__(self, merged_graph: bytes, threads: int) -> None:
        """`merged_graph` is from `export_merged`."""
        import onnx

        model = onnx.load_from_string(merged_graph)
        self._names = [given.name for given in model.graph.input[1:]]
        for given in model.graph.input[1:]:
            kind = given.type.tensor_type
            model.graph.initializer.add(
                name=given.name,
                data_type=kind.elem_type,
                dims=[axis.dim_value for axis in kind.shape.dim],
                data_location=onnx.TensorProto.EXTERNAL,
                external_data=[{"key": "location", "value": "memory"}],
            )
        del model.graph.input[1:]
        self._graph = model.SerializeToString()
        self._threads = threads

    def filled(self, weights: PackedTensors) -> ConstantWeights:
        """Opens a session, which takes up to three more copies of the weights meanwhile."""
        arrays = {name: weights.views[name].contiguous().numpy() for name in self._names}
        session = open_session(self._graph, weights.flat.device, self._threads, arrays)
        del arrays
        cpu.return_freed_memory()
        return ConstantWeights(session)
