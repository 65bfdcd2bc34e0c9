"""Getting the most from a processor: its number formats, kernels, threads and memory."""

import ctypes
import mmap
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LARGE_WEIGHT = 1 << 16
_MOST_TOKENS = 1024
_threads = threading.local()
_FEATURES = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
_IS_INTEL = "intel" in str(_FEATURES.get("cpu_name")).lower()


def has_bfloat16() -> bool:
    """Whether the processor has bfloat16 in hardware. Emulated, it is far slower than float32."""
    if _FEATURES:
        return any(_FEATURES.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return bool(torch.cpu._is_avx512_bf16_supported())


def use_threads(count: int) -> None:
    """Sets how many threads torch uses for the calling thread's work."""
    if not hasattr(_threads, "count"):
        # Also makes torch do its lazy set-up, which would undo our choice, now.
        _threads.count = torch.get_num_threads()
    if _threads.count != count:
        torch.set_num_threads(count)
        _threads.count = count


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@cache
def keep_freed_memory() -> None:
    """Makes glibc keep large freed blocks, or every layer would pay page faults for new ones."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, mib in ((trim_threshold, 128), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, mib << 20)


def return_freed_memory() -> None:
    """Makes glibc give its freed blocks back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def use_huge_pages(tensor: Tensor) -> None:
    """Asks for huge pages under a large tensor.

    Filling fresh weights otherwise takes ten thousand page faults, which is most of a merge.
    """
    if tensor.is_cpu and tensor.nbytes >= 4 << 20 and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skip)
        size = ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)


class CpuKernels(TorchFunctionMode):
    """A context that swaps in quicker linear and attention kernels, on this thread alone."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, quicker = kwargs or {}, _QUICKER.get(func)
        result = quicker(*args, **kwargs) if quicker else None
        return func(*args, **kwargs) if result is None else result


def kernels_for(device: torch.device) -> AbstractContextManager[object]:
    return CpuKernels() if device.type == "cpu" else nullcontext()


def quick_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer by the device's quickest kernel."""
    quicker = _QUICKER.get(functional.linear) if input.is_cpu else None
    result = quicker(input, weight, bias) if quicker else None
    return functional.linear(input, weight, bias) if result is None else result


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """A linear layer by oneDNN, or None where torch's own is as good.

    In float32 torch would call MKL, which takes twice as long on AMD's processors.
    """
    is_mkl_quicker = _IS_INTEL and weight.dtype == torch.float32
    if is_mkl_quicker or weight.numel() < _LARGE_WEIGHT or not input.is_contiguous():
        return None
    if weight.dtype == torch.bfloat16 and not has_bfloat16():
        return None
    needs_gradient = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
    if needs_gradient or input.dtype != weight.dtype:
        return None
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *more: Any, **named: Any
) -> Tensor | None:
    """Attention as two plain products, since the fused kernel makes poor use of bfloat16."""
    scale = named.pop("scale", None) or query.shape[-1] ** -0.5
    has_extras = more or any(isinstance(given, Tensor) or given for given in named.values())
    if has_extras or query.dtype != torch.bfloat16 or key.shape[-2] > _MOST_TOKENS:
        return None
    # Softmax ignores a shift of all keys. Without it the products are smaller, and round less.
    centred = key - key.mean(-2, keepdim=True)
    return ((query * scale) @ centred.transpose(-1, -2)).softmax(-1) @ value


_QUICKER: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    functional.scaled_dot_product_attention: _attention
}
if platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
    _QUICKER[functional.linear] = _linear
