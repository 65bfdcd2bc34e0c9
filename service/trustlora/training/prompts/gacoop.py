"""Which way a prompt steps: CoOp (arXiv 2109.01134), LoCoOp (2306.01293) and GaCoOp (2411.15736).

G_i is the gradient of the classification loss, and G_o that of LoCoOp's regulariser. CoOp steps
along G_i, and LoCoOp along G_i + 0.25·G_o. GaCoOp takes G_i less any part of it that opposes G_o.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Direction = Callable[[Tensor, Tensor], Tensor]

_REGULARISER_WEIGHT = 0.25
_TOP_SHARE = 0.2  # 200 of ImageNet's 1,000 classes.


def background_loss(patch_logits: Tensor, labels: Tensor) -> Tensor:
    """Minus the mean entropy of the patches whose top classes lack their image's own."""
    top = patch_logits.topk(max(round(_TOP_SHARE * patch_logits.shape[-1]), 1)).indices
    is_background = (top != labels[:, None, None]).all(-1)
    log_p = patch_logits.log_softmax(-1)
    return ((log_p.exp() * log_p).sum(-1) * is_background).sum() / is_background.sum().clamp_min(1)


def aligned(inside: Tensor, outside: Tensor) -> Tensor:
    """GaCoOp's direction: G_i (`inside`), less any part of it that opposes G_o (`outside`)."""
    # In float32 a small G_o's squared length would round to nothing.
    exact, other = inside.double(), outside.double()
    overlap = (exact * other).sum()
    projected = exact - overlap / other.square().sum() * other
    return torch.where(overlap < 0, projected, exact).to(inside)


DIRECTIONS: dict[str, Direction] = {
    "coop": lambda inside, _: inside,
    "locoop": lambda inside, outside: inside + _REGULARISER_WEIGHT * outside,
    "gacoop": aligned,
}
