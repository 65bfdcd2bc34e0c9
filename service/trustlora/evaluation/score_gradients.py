"""A table's scores again, in torch, since those in NumPy have no gradients."""

import torch
from torch import Tensor
from torch.nn import functional

from trustlora.decision.scorer import Scorer
from trustlora.decision.scores import ScoreName
from trustlora.decision.scores.fused import SHARPNESS
from trustlora.decision.signals import DISTANCE_COLUMN, MSP_COLUMN


def differentiable_score(
    scorer: Scorer, name: ScoreName, logits: Tensor, features: Tensor
) -> Tensor:
    width = scorer.means.shape[1]
    if name != "fused" and name != "msp":
        return features[:, width + scorer.own_scores.index(name)]
    means, directions, right, usual, weaker = (
        torch.tensor(array, dtype=torch.float64, device=logits.device)
        for array in (scorer.means, scorer.directions, scorer.right, scorer.usual, scorer.weaker)
    )
    measured = _signals(logits.double(), features[:, :width].double(), means, directions)
    if name == "msp":
        return measured[:, MSP_COLUMN]
    pair = torch.stack([measured[:, MSP_COLUMN], -measured[:, DISTANCE_COLUMN]], dim=1)
    soft_minimum = -(-SHARPNESS * (pair - usual[0]) / usual[1]).logsumexp(1) / SHARPNESS
    return measured @ right[:-1] + right[-1] + weaker * soft_minimum


def _signals(logits: Tensor, features: Tensor, means: Tensor, directions: Tensor) -> Tensor:
    ranked, log_p = logits.sort(1).values, logits.log_softmax(1)
    points, centres = functional.normalize(features), means[logits.argmax(1)]
    offsets = points - centres
    columns = (
        ranked[:, -1] - ranked[:, :-1].logsumexp(1),
        ranked[:, -1] - ranked[:, -2],
        ranked[:, -1],
        functional.normalize(ranked - ranked.mean(1, keepdim=True))[:, -1],
        (log_p.exp() * log_p).sum(1),
        (points * functional.normalize(centres)).sum(1),
        ((offsets - offsets @ directions.T @ directions).square().sum(1) + 1e-12).log(),
        features.norm(dim=1),
    )
    return torch.stack(columns, dim=1)
