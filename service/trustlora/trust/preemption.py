"""Lets other work cut into a long forward and backward pass, between any two layers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def pausing(layers: Iterable[nn.Module], pause: Callable[[], None]) -> Iterator[None]:
    """`pause` is called on this thread after each layer, both ways."""

    def after_layer(_: nn.Module, __: object, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda _: pause())
        pause()

    with ExitStack() as stack:
        # On CUDA the backward pass, and so its hooks, would otherwise run on another thread.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(after_layer))
        yield
