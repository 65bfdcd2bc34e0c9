"""Gives a head the training features that its nearest-neighbour score looks among."""

import numpy as np
import torch
from rich.progress import Progress
from torch.nn import functional

from trustlora.datasets.views import Examples
from trustlora.model.heads import NeighbourHead
from trustlora.model.network import Network
from trustlora.training.task import features_of, some_of_each_class

FEWEST_A_CLASS = 20
BANK_SIZE = 4096
# Of the smallest class, or its images' k-th neighbours would be of another.
_NEIGHBOURS_SHARE = 0.02


def with_neighbours(
    network: Network, examples: Examples, seed: int, progress: Progress
) -> NeighbourHead:
    classes = network.head.out_features
    chosen = some_of_each_class(examples, max(BANK_SIZE // classes, FEWEST_A_CLASS), seed)
    features = features_of(network, chosen, "Finding neighbours", progress)
    k = max(round(_NEIGHBOURS_SHARE * np.bincount(chosen.labels).min()), 1)
    more = {"bank": functional.normalize(torch.from_numpy(features)), "k": torch.tensor(k)}
    head = NeighbourHead.of(network.head.state_dict() | more)
    return head.requires_grad_(False).to(network.device)
