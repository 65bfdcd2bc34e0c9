"""Adversarial examples: small changes to images, chosen from the model's own gradients.

They act on views, in whole levels of 255, so each result is a picture that could be sent.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from trustlora.model.heads import Outputs
from trustlora.model.network import Network

LabelPerturbation = Literal["fgsm", "pgd", "jitter"]
AttackLoss = Callable[[Tensor], Tensor]
"""What an attack maximises: `(n,)` values for changed views. Higher is worse for the model."""

_JITTER_SCALE = 10
_JITTER_NOISE = 0.1


class ViewNetwork:
    """The network as a differentiable function of views, as floats `(n, size, size, 3)`."""

    def __init__(self, network: Network) -> None:
        self._network, steps = network, network.preprocessing
        # Resizing is linear, so Pillow's own weights are what it makes of an identity matrix.
        identity = Image.fromarray(np.eye(steps.view_size, dtype=np.float32))
        weights = np.array(identity.resize((steps.view_size, steps.input_size), steps.filter))
        self._enlarging = torch.from_numpy(weights).to(network.device)

    def __call__(self, views: Tensor) -> Outputs:
        network, images = self._network, views.permute(0, 3, 1, 2)
        if images.shape[-1] != len(self._enlarging):
            with torch.autocast(images.device.type, enabled=False):
                across = (images @ self._enlarging.T).clamp(0, 255)
                images = (self._enlarging @ across).clamp(0, 255)
        return network.head.read(network.backbone, (images - network.mean) / network.std)


def ascend(
    harm: AttackLoss, views: Tensor, epsilon: int, steps: int, generator: torch.Generator | None
) -> Tensor:
    """Projected sign-gradient ascent, which keeps every level within `epsilon` of its own.

    With a `generator` it starts at a random point.
    """
    low, high = (views - epsilon).clamp_min(0), (views + epsilon).clamp_max(255)
    changed, stride = views, math.ceil(epsilon / min(steps, 4))
    if generator is not None:
        start = torch.randint(-epsilon, epsilon + 1, views.shape, generator=generator)
        changed = (views + start.to(views.device)).clamp(low, high)
    for _ in range(steps):
        changed = changed.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(harm(changed).sum(), changed)
        changed = (changed.detach() + stride * gradient.nan_to_num().sign()).clamp(low, high)
    return changed


def jitter_loss(logits: Tensor, labels: Tensor, change: Tensor, noise: Tensor) -> Tensor:
    """The `(n,)` losses of the Jitter attack (Schwinn et al., arXiv 2105.10304).

    `change` is each image's largest, as a share of 255.
    """
    scaled = _JITTER_SCALE * logits / logits.abs().amax(1, keepdim=True).clamp_min(1e-12)
    target = functional.one_hot(labels, logits.shape[1])
    distance = (scaled.softmax(1) + _JITTER_NOISE * noise - target).square().mean(1)
    is_done = (logits.argmax(1) != labels) & (change > 0)
    return distance / torch.where(is_done, change, 1)


def against_labels(
    kind: LabelPerturbation,
    run: Callable[[Tensor], Outputs],
    views: Tensor,
    labels: Tensor,
    epsilon: int,
    steps: int,
    generator: torch.Generator,
) -> Tensor:
    """The views, perturbed so that the network gets their labels wrong.

    FGSM (arXiv 1412.6572) is one step up the cross-entropy, and PGD (1706.06083) is many.
    """

    def cross_entropy(changed: Tensor) -> Tensor:
        # In float32 a sure image's loss is flat, which would pass for robustness.
        return functional.cross_entropy(run(changed)[0].double(), labels, reduction="none")

    def jitter(changed: Tensor) -> Tensor:
        logits = run(changed)[0].float()
        noise = torch.randn(logits.shape, generator=generator).to(logits.device, non_blocking=True)
        return jitter_loss(logits, labels, (changed - views).abs().flatten(1).amax(1) / 255, noise)

    if kind == "fgsm":
        return ascend(cross_entropy, views, epsilon, 1, None)
    return ascend(cross_entropy if kind == "pgd" else jitter, views, epsilon, steps, generator)
