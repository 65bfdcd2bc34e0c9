"""Changes to a copy of the backbone that save work and leave its features as they are."""

from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import Tensor, nn

from trustlora.model.backbone import Backbone


def skip_unread_tokens(backbone: Backbone, probe: Tensor, expected: Tensor) -> None:
    """Runs the last MLP on the class token alone, where the features stay the same."""
    blocks = [m for path, m in backbone.module.named_modules() if path.endswith(".mlp")]
    if not blocks:
        return
    hook = blocks[-1].register_forward_pre_hook(_first_token)
    with suppress(RuntimeError, ValueError):  # What follows needs every token.
        if (backbone(probe) - expected).norm() <= 1e-5 * expected.norm():
            return
    hook.remove()


def _first_token(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0][:, :1].contiguous(), *inputs[1:]) if inputs[0].ndim == 3 else inputs


def fold_batch_norms(backbone: Backbone, probe: Tensor) -> dict[str, Tensor]:
    """Folds each BatchNorm into the convolution before it, and returns the channels' factors.

    A delta to such a layer needs the same factor. The caller must check the result, since a
    convolution's output may also have been used without its norm.
    """
    scales = {}
    for name, path in _pairs(backbone, probe).items():
        layer, norm = backbone.layer(name), backbone.module.get_submodule(path)
        assert isinstance(norm, nn.BatchNorm2d)
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        shift = -norm.running_mean if layer.bias is None else layer.bias - norm.running_mean
        layer.weight = nn.Parameter(layer.weight * scale.view(-1, 1, 1, 1), requires_grad=False)
        layer.bias = nn.Parameter(shift * scale + norm.bias, requires_grad=False)
        backbone.module.set_submodule(path, nn.Identity())
        scales[name] = scale
    return scales


def _pairs(backbone: Backbone, probe: Tensor) -> dict[str, str]:
    """Each layer whose very output a plain BatchNorm takes, and that norm's path."""
    last: tuple[str, Tensor] | None = None
    pairs = {}

    def after_layer(name: str, _: nn.Module, __: object, output: Tensor) -> None:
        nonlocal last
        last = name, output

    def before_norm(path: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if last and inputs and inputs[0] is last[1]:
            pairs[last[0]] = path

    with ExitStack() as hooks, torch.no_grad():
        for name in backbone.layers:
            if isinstance(layer := backbone.layer(name), nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(partial(after_layer, name)))
        for path, module in backbone.module.named_modules():
            if type(module) is nn.BatchNorm2d and module.affine and module.track_running_stats:
                hooks.enter_context(module.register_forward_pre_hook(partial(before_norm, path)))
        backbone(probe)
    return pairs
