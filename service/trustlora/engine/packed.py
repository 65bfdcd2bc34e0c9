"""Named tensors in one allocation, so that one copy moves them all and one release frees them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from trustlora.engine.cpu import use_huge_pages

# In elements. Kernels are fastest on aligned addresses.
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class PackedTensors:
    """Named tensors (`views`) that share one contiguous buffer (`flat`)."""

    flat: Tensor
    views: dict[str, Tensor]

    @classmethod
    def empty(
        cls,
        like: Mapping[str, Tensor],
        dtype: torch.dtype,
        device: torch.device,
        layout: torch.memory_format,
    ) -> Self:
        """Uninitialised tensors shaped as in `like`. `layout` is that of convolutions' kernels."""
        sizes = [math.ceil(tensor.numel() / _ALIGNMENT) * _ALIGNMENT for tensor in like.values()]
        flat, views = torch.empty(sum(sizes), dtype=dtype, device=device), {}
        use_huge_pages(flat)
        for (name, tensor), part in zip(like.items(), flat.split(sizes), strict=True):
            own = layout if tensor.ndim == 4 else torch.contiguous_format
            strides = torch.empty(tensor.shape, device="meta", memory_format=own).stride()
            views[name] = part.as_strided(tensor.shape, strides)
        return cls(flat, views)

    def filled(self, tensors: Mapping[str, Tensor]) -> Self:
        for name, view in self.views.items():
            view.copy_(tensors[name])
        return self
