"""ONNX Runtime sessions that run where they were asked to, or not at all."""

from collections.abc import Mapping
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trustlora.errors import InvalidInput

_WHEELS = ("onnxruntime", "onnxruntime-gpu")


def installed_wheels() -> list[str]:
    return [name for name in _WHEELS if any(distributions(name=name))]


def why_unusable(device: torch.device) -> str | None:
    """Why ONNX Runtime cannot run on this device, with the cure, or None if it can."""
    wheels, extra = installed_wheels(), "gpu" if device.type == "cuda" else "cpu"
    if len(wheels) > 1:
        return (
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. "
            "Uninstall both, and install one."
        )
    if not wheels or not find_spec("onnx"):
        return f"ONNX Runtime is not installed. Install trustlora with its `{extra}` extra."
    if device.type != "cuda":
        return None
    if wheels == ["onnxruntime"]:
        return "The installed onnxruntime has no CUDA. Uninstall it, and install the `gpu` extra."
    import onnxruntime

    theirs, ours = getattr(onnxruntime, "cuda_version", ""), torch.version.cuda or ""
    if theirs and theirs.split(".")[0] != ours.split(".")[0]:
        return (
            f"onnxruntime-gpu is for CUDA {theirs}, and torch for {ours}. Install a matching pair."
        )
    return None


def open_session(
    graph: bytes,
    device: torch.device,
    threads: int,
    constants: Mapping[str, NDArray[np.float32]] | None = None,
) -> Any:
    """A session of a graph. `constants` are copied into its external initializers."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # A spinning thread would hold a core that the decoder needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if constants:
        values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, constants.values()))
        options.add_external_initializers(list(constants), values)
        # There may be many such sessions, and each arena would keep its own peak.
        options.enable_cpu_mem_arena = False
    name, own = "CPUExecutionProvider", {}
    if device.type == "cuda":
        name, own = "CUDAExecutionProvider", {"device_id": device.index or 0, "use_tf32": 0}
    settings = {key: str(value) for key, value in own.items()}
    session = onnxruntime.InferenceSession(graph, options, [(name, settings)], enable_fallback=0)
    session.disable_fallback()
    if name not in session.get_providers():
        raise InvalidInput(
            f"ONNX Runtime could not start its {name}, and would have run on the CPU. "
            "Its own message above names the missing library."
        )
    return session
