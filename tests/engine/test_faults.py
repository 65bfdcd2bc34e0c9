"""Which of CUDA's errors end the process. None of this needs a GPU."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.torch_version import TorchVersion

from tests.support.engines import backend_for
from trustlora.engine import autotune
from trustlora.engine.backends.cuda_graphs import BrokenCapture, GraphRunner, cuda_recorder
from trustlora.engine.faults import is_fatal, is_out_of_memory

# The first is torch 2.11's.
FOOTERS = (
    "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
    "Device-side assertions were explicitly omitted for this error check; the error probably arose "
    "while initializing the DSA handlers.",
)
OUT_OF_MEMORY = 2
# By CUDA's header, "the process must be terminated and relaunched" after these.
STICKY = 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721
PASSING = 1, OUT_OF_MEMORY, 701, 900


@pytest.mark.skipif(not (torch.version.cuda or "").startswith("13"), reason="needs CUDA 13's texts")
@pytest.mark.parametrize("footer", FOOTERS)
def test_cudas_own_words_decide_whatever_torch_appends(footer):
    runtime = torch._C._cudart
    for code in STICKY + PASSING:
        text = runtime.cudaGetErrorString(runtime.cudaError(code))
        error = torch.AcceleratorError(f"CUDA error: {text}\n{footer}\n")
        assert is_fatal(error) == (code in STICKY), text
        assert is_out_of_memory(error) == (code == OUT_OF_MEMORY), text


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for torch's capture. With `refuses`, ending one raises as it does on a GPU."""
    state = mock.Mock(refuses=False, is_capturing=False)

    @contextmanager
    def graph(*_, **__):
        state.is_capturing = True
        try:
            yield
        finally:
            state.is_capturing = False
            if state.refuses:
                raise RuntimeError("CUDA error: operation failed due to a previous error")

    for name in ("graph_pool_handle", "Stream", "stream", "current_stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "graph", graph)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0+cu130"))
    return state


@pytest.mark.parametrize("refuses", [False, True])
def test_only_a_capture_that_cuda_refuses_to_end_is_fatal(cuda, refuses):
    def run():
        if cuda.is_capturing:
            raise torch.OutOfMemoryError("CUDA out of memory")

    cuda.refuses = refuses
    with pytest.raises(BrokenCapture if refuses else torch.OutOfMemoryError) as failure:
        cuda_recorder()(run)
    assert is_fatal(failure.value) == refuses


def test_a_start_falls_back_from_a_refused_capture_only_where_torch_recovers(
    cuda, model, monkeypatch
):
    candidates = [autotune.ExecutionPath("torch", "float32", graphs) for graphs in (True, False)]
    monkeypatch.setattr(autotune, "_candidates", lambda *_: candidates)
    monkeypatch.setattr(autotune, "GraphRunner", lambda own, _, how: GraphRunner(own, [32], how))
    cuda.refuses = True
    with pytest.raises(BrokenCapture, match="--no-cuda-graphs"):
        backend_for(model)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.14.1+cu130"))
    assert not isinstance(backend_for(model).runner, GraphRunner)
