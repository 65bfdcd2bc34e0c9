"""`fit --quick`: a linear head on the backbone's frozen features."""

from itertools import chain

import numpy as np
import torch
from rich.progress import Progress

from trustlora.calibration.offline import OfflineRunner
from trustlora.calibration.tables import ScorerRows
from trustlora.datasets.views import Examples
from trustlora.decision.traffic import Kind
from trustlora.lora.mix import Mix
from trustlora.model.network import Network
from trustlora.training.damage import damage
from trustlora.training.refit import FOLDS, Linear, refit
from trustlora.training.task import some_of_each_class

MOST_IMAGES = 5000
_FEWEST_A_CLASS = 5


def fit_head(network: Network, examples: Examples, seed: int, progress: Progress) -> ScorerRows:
    """Fits the head on the images and a damaged copy of each.

    Nothing else has learnt from them, so with out-of-fold logits they can fit the scorer too.
    """
    head, random = network.head, np.random.default_rng([seed, 4])
    chosen = some_of_each_class(
        examples, max(MOST_IMAGES // head.out_features, _FEWEST_A_CLASS), seed
    )
    views = chain(chosen, (damage([view], random)[0] for view in chosen))
    runner, base = OfflineRunner(network, progress), Mix.of("", {}, {})
    features = runner.run("Reading features", base, views, 2 * len(chosen))[1].astype(np.float64)
    labels, groups = np.tile(chosen.labels, 2), np.tile(chosen.groups, 2)
    # In turns by class, so that every fold has each class. A group stays in one fold.
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    folds = np.argsort(np.argsort(firsts))[members] % FOLDS
    blank = Linear(np.zeros(tuple(head.weight.shape)), np.zeros(head.out_features))
    fitted = refit(blank, features, labels, folds)
    with torch.no_grad():
        head.weight.copy_(torch.from_numpy(fitted.head.weight))
        head.bias.copy_(torch.from_numpy(fitted.head.bias))
    kinds = np.repeat([Kind.CLEAN, Kind.CORRUPTED], len(chosen))
    # Their groups must differ from the held-out images'.
    return ScorerRows(fitted.unseen_logits(features, folds), features, labels, kinds, -1 - groups)
