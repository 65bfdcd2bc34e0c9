"""Trainable low-rank branches beside a backbone's frozen layers."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trustlora.engine.cpu import quick_linear
from trustlora.lora.adapter import Adapter, Factors
from trustlora.model.backbone import Backbone


class TrainableLora(nn.Module):
    """LoRA factors as parameters, for every adaptable layer but the one that reads the image.

    A starts as a random projection and B as zero, so training starts from the frozen network.
    """

    def __init__(self, backbone: Backbone, rank: int, *, train_a: bool, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        # The layer that reads the image is left alone: its three channels leave no room for rank.
        self._names = [name for name, layer in backbone.layers.items() if layer.shape[1] > 3]
        self.a = nn.ParameterList()
        self.b = nn.ParameterList()
        for name in self._names:
            outputs, *inputs = backbone.layers[name].shape
            # The method counts a convolution's rank per kernel position.
            layer_rank = min(rank * math.prod(inputs[1:]), outputs)
            a = torch.randn(layer_rank, *inputs, generator=generator) / math.sqrt(math.prod(inputs))
            self.a.append(nn.Parameter(a, requires_grad=train_a))
            self.b.append(nn.Parameter(torch.zeros(outputs, layer_rank)))

    @contextmanager
    def attached(self, backbone: Backbone, dtype: torch.dtype | None = None) -> Iterator[None]:
        """Runs the backbone with these factors, and with gradients for them.

        It lasts for one optimiser step, since layers are merged as it is entered. A `dtype`
        is for forward passes under autocast.
        """
        with ExitStack() as undo:
            for name, a, b in zip(self._names, self.a, self.b, strict=True):
                layer = backbone.layer(name)
                if isinstance(layer, nn.Conv2d) and a.requires_grad:
                    undo.enter_context(layer.register_forward_hook(partial(add_branch, a, b)))
                    continue
                merged = _merged(layer, a, b).to(dtype)
                if isinstance(layer, nn.Conv2d):
                    kernels = (_as_kernel(merged.view_as(layer.weight)), _as_kernel(a))
                    vars(layer)["forward"] = partial(_merged_conv, layer, *kernels, b)
                else:
                    vars(layer)["forward"] = partial(_MergedLinear.apply, merged, layer.bias, a, b)
                undo.callback(vars(layer).pop, "forward")
            yield

    @contextmanager
    def frozen(self, backbone: Backbone) -> Iterator[None]:
        """Runs the backbone on plain merged weights, where only the images need gradients."""
        layers = list(map(backbone.layer, self._names))
        own = [layer.weight.data for layer in layers]
        try:
            for layer, a, b in zip(layers, self.a, self.b, strict=True):
                layer.weight.data = _merged(layer, a, b).view_as(layer.weight)
            yield
        finally:
            for layer, weight in zip(layers, own, strict=True):
                layer.weight.data = weight

    def adapter(self) -> Adapter:
        """A copy of the factors as they are now, on the CPU."""
        a, b = ([factor.detach().cpu().clone() for factor in side] for side in (self.a, self.b))
        return Adapter(dict(zip(self._names, map(Factors, a, b), strict=True)))


def _merged(layer: nn.Linear | nn.Conv2d, a: Tensor, b: Tensor) -> Tensor:
    return torch.addmm(layer.weight.flatten(1), b.detach(), a.detach().flatten(1))


class _MergedLinear(torch.autograd.Function):
    """A linear layer with LoRA, y = x·(W + B·A)ᵀ, as one product.

    On a CPU a separate branch costs a fifth more, in memory traffic.
    """

    @staticmethod
    def forward(
        ctx: Any, merged: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, x: Tensor
    ) -> Tensor:
        x, bias = x.to(merged.dtype), None if bias is None else bias.to(merged.dtype)
        rows, thin = x.flatten(0, -2), a.to(merged.dtype)
        ctx.save_for_backward(merged, b, rows @ thin.T, rows if a.requires_grad else None)
        return quick_linear(x, merged, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        merged, b, projected, rows = ctx.saved_tensors
        gradient = gradients[0].flatten(0, -2)
        for_a = None if rows is None else (gradient @ b.to(merged.dtype)).T @ rows
        for_x = quick_linear(gradients[0], merged.T) if ctx.needs_input_grad[-1] else None
        return None, None, for_a, (projected.T @ gradient).T, for_x


def _as_kernel(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def _merged_conv(layer: nn.Conv2d, merged: Tensor, a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """A convolution with a frozen A. The merged kernel gives the output and x's gradient, and A·x
    serves B alone.
    """
    projected = layer._conv_forward(x.detach(), a, None)
    return _GradientForB.apply(layer._conv_forward(x, merged, layer.bias), projected, b)


class _GradientForB(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, projected: Tensor, _: Tensor) -> Tensor:
        ctx.save_for_backward(projected)
        ctx.mark_dirty(output)  # Or it could not be changed in place later, as ReLU does.
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, projected = (
            t.permute(0, 2, 3, 1).flatten(0, 2) for t in (*gradients, *ctx.saved_tensors)
        )
        return gradients[0], None, rows.T @ projected


def add_branch(
    a: Tensor, b: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    """Adds B·A·x to a layer's output. With `a` and `b` given, it is a forward hook."""
    if isinstance(layer, nn.Conv2d):
        narrow = layer._conv_forward(inputs[0], a, None)
        return output + functional.conv2d(narrow, b[:, :, None, None])
    return output + functional.linear(functional.linear(inputs[0], a), b)
