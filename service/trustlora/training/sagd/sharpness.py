"""Sharpness-aware steps (arXiv 2010.01412): the gradient is taken at the worst point nearby.

Only the features lie on curved spaces. The trained weights lie in a flat one, where the Riemannian
form of this step is the plain one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def uphill(parameters: Sequence[Tensor], radius: float) -> Iterator[None]:
    """Moves the parameters `radius` along their gradients, which it clears, and back on exit.

    A backward pass inside it leaves the sharpness-aware gradients.
    """
    moved = [(p, p.data, p.grad) for p in parameters if p.grad is not None]
    scale = radius / nn.utils.get_total_norm([gradient for *_, gradient in moved]).clamp_min(1e-12)
    try:
        for parameter, own, gradient in moved:
            parameter.data, parameter.grad = torch.addcmul(own, gradient, scale), None
        yield
    finally:
        for parameter, own, _ in moved:
            parameter.data = own
