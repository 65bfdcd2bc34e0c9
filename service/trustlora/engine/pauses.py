"""Lets other work cut into a long forward and backward pass, between any two layers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def pausing(layers: Iterable[nn.Module], pause: Callable[[], None]) -> Iterator[None]:
    """`pause` is called on this thread after each layer, both ways. It may run the same layers."""
    is_paused = False

    def give_way(_: object = None) -> None:
        nonlocal is_paused
        is_paused = True
        try:
            pause()
        finally:
            is_paused = False

    def after_layer(_: nn.Module, __: object, output: Tensor) -> None:
        if not is_paused:
            if output.requires_grad:
                output.register_hook(give_way)
            give_way()

    with ExitStack() as stack:
        # On CUDA the backward pass, and so its hooks, would otherwise run on another thread.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(after_layer))
        yield
