"""Losses that draw each class together, on a sphere and in a Poincaré ball."""

import torch
from torch import Tensor
from torch.nn import functional

_SPHERE_TEMPERATURE = 0.1
_BALL_TEMPERATURE = 0.2
_MOMENTUM = 0.95
_EDGE = 1 - 1e-5


def moved_prototypes(prototypes: Tensor, points: Tensor, labels: Tensor) -> Tensor:
    """A moving average of each class's unit features, with a turn of `_MOMENTUM` for each image."""
    members = functional.one_hot(labels, len(prototypes)).to(points.dtype).T
    counts = members.sum(1, keepdim=True)
    kept = _MOMENTUM**counts
    moved = kept * prototypes + (1 - kept) * (members @ points) / counts.clamp_min(1)
    return functional.normalize(moved)


def sphere_loss(prototypes: Tensor, points: Tensor, labels: Tensor) -> Tensor:
    """CIDER's compactness and dispersion (arXiv 2203.04450). The second moves the prototypes."""
    closeness = points @ prototypes.detach().T / _SPHERE_TEMPERATURE
    between = _without_diagonal(prototypes @ prototypes.T / _SPHERE_TEMPERATURE)
    dispersion = (between.exp().sum(1) / (len(prototypes) - 1)).log().mean()
    return functional.cross_entropy(closeness, labels) + dispersion


def into_ball(features: Tensor) -> Tensor:
    """The exponential map at the origin, with the batch's mean length as the unit."""
    lengths = features.norm(dim=1, keepdim=True)
    radii = (lengths / lengths.mean().clamp_min(1e-12)).tanh().clamp_max(_EDGE)
    return radii * functional.normalize(features)


def poincare_distances(points: Tensor) -> Tensor:
    """`(n, n)` distances in the ball: arcosh(1 + 2‖x − y‖² / ((1 − ‖x‖²)(1 − ‖y‖²)))."""
    squares = points.square().sum(1)
    gaps = squares[:, None] + squares - 2 * points @ points.T
    # The same by arsinh, whose gradient stays finite where two points meet.
    return 2 * (gaps.clamp_min(1e-12) / torch.outer(1 - squares, 1 - squares)).sqrt().asinh()


def hyperbolic_loss(features: Tensor, labels: Tensor) -> Tensor:
    """The supervised contrastive loss (arXiv 2004.11362), by distance in the ball."""
    nearness = -poincare_distances(into_ball(features.double())) / _BALL_TEMPERATURE
    log_p = nearness - _without_diagonal(nearness).logsumexp(1, keepdim=True)
    fellows = (labels[:, None] == labels).fill_diagonal_(False)
    return -((log_p * fellows).sum(1) / fellows.sum(1).clamp_min(1)).mean().to(features.dtype)


def _without_diagonal(square: Tensor) -> Tensor:
    own = torch.eye(len(square), dtype=torch.bool, device=square.device)
    return square.masked_fill(own, -torch.inf)
