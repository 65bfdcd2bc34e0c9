"""Gives a head the training features that its nearest-neighbour score looks among."""

import torch
from rich.progress import Progress
from torch.nn import functional

from trustlora.images.views import Examples
from trustlora.model.heads import NeighbourHead
from trustlora.model.network import Network
from trustlora.training.task import features_of, some_of_each_class

FEWEST_A_CLASS = 20
BANK_SIZE = 4096
_NEIGHBOURS_SHARE = 0.02  # Of a class.


def with_neighbours(
    network: Network, examples: Examples, seed: int, progress: Progress
) -> NeighbourHead:
    classes = network.head.out_features
    chosen = some_of_each_class(examples, max(BANK_SIZE // classes, FEWEST_A_CLASS), seed)
    features = features_of(network, chosen, "Finding neighbours", progress)
    k = max(round(_NEIGHBOURS_SHARE * len(chosen) / classes), 1)
    more = {"bank": functional.normalize(torch.from_numpy(features)), "k": torch.tensor(k)}
    head = NeighbourHead.of(network.head.state_dict() | more)
    return head.requires_grad_(False).to(network.device)
