"""Scores as differentiable functions of a network's outputs, for `evaluate --perturb score`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from trustlora.decision.scorer import Scorer
from trustlora.decision.scores import ScoreName, get_score
from trustlora.decision.scores.base import ScoreInputs
from trustlora.errors import InvalidInput


def differentiable_score(scorer: Scorer, name: ScoreName) -> Callable[..., Tensor]:
    """A function from the network's outputs, as tensors, to `(n,)` scores with gradients."""
    if (in_torch := get_score(name).differentiable) is None:
        raise InvalidInput(
            f"--perturb score follows the score's gradient, and {name} has none. "
            "Use another --score, or --perturb pgd."
        )

    def score(*outputs: Tensor) -> Tensor:
        logits, features, *others = (output.double() for output in outputs)
        by_name = dict(zip(scorer.head_scores, others, strict=True))
        shapes = map(logits.new_tensor, (scorer.means, scorer.directions))
        return in_torch(
            ScoreInputs(logits, features, by_name, _signals(logits, features, *shapes), scorer)
        )

    return score


def _signals(logits: Tensor, features: Tensor, means: Tensor, directions: Tensor) -> Tensor:
    """`decision.signals.signals` again, in torch."""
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
