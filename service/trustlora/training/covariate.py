"""The `covariate` adapter: keep the answer when the image is damaged.

By default, loss = CE(damaged) + 4·(1 − cos(features, the base's features of the clean image)).
That of arXiv 2504.14545 is CE(clean) + 12·JS(p_clean, p_aug1, p_aug2), on two AugMix views.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import AugMix

from trustlora.model.network import Network
from trustlora.training.damage import damage
from trustlora.training.loop import Batch

_PULL_WEIGHT = 4
_CONSISTENCY_WEIGHT = 12
# Without brightness, contrast, colour and sharpness, which overlap the evaluation's corruptions.
_AUGMIX = AugMix(all_ops=False)


def damage_loss(network: Network, clean: Mapping[int, Tensor], batch: Batch) -> Tensor:
    """`clean` has the base's features of each view, by its place in the file."""
    logits, features, *_ = network(network.preprocessing.batch(damage(batch.views, batch.random)))
    targets = torch.stack([clean[index] for index in batch.indices]).to(features.device)
    distance = 1 - functional.cosine_similarity(features.float(), targets).mean()
    return functional.cross_entropy(logits, batch.labels) + _PULL_WEIGHT * distance


def jensen_shannon(logits: Tensor) -> Tensor:
    """The mean divergence among the views, from logits shaped (views, images, classes)."""
    log_p = logits.log_softmax(-1)
    log_mean = log_p.logsumexp(0) - math.log(len(logits))
    return (log_p.exp() * (log_p - log_mean)).sum(-1).mean()


def covariate_loss(network: Network, batch: Batch, augmix: AugMix = _AUGMIX) -> Tensor:
    with torch.random.fork_rng(devices=[]):  # AugMix draws from torch's global generator.
        torch.default_generator.manual_seed(int(batch.random.integers(2**31)))
        augmented = [np.asarray(augmix(Image.fromarray(view))) for view in batch.views * 2]
    logits = network(network.preprocessing.batch(batch.views + augmented))[0]
    by_view = logits.unflatten(0, (3, -1))
    clean_loss = functional.cross_entropy(by_view[0], batch.labels)
    return clean_loss + _CONSISTENCY_WEIGHT * jensen_shannon(by_view)
