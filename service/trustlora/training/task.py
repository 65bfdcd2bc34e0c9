"""The base: a head and a low-rank task delta, trained with cross-entropy.

With a head alone the two adapters would learn the task itself, and negating one would undo it.
"""

import numpy as np
import torch
from rich.progress import Progress
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional

from trustlora.cores import one_blas_thread
from trustlora.datasets.views import Examples
from trustlora.decision.arrays import Floats
from trustlora.engine.cpu import kernels_for
from trustlora.model.network import Network
from trustlora.training.loop import BATCH_SIZE, Batch

PROBE_IMAGES = 1500


def task_loss(network: Network, batch: Batch) -> Tensor:
    logits = network(network.preprocessing.batch(batch.views))[0]
    return functional.cross_entropy(logits, batch.labels)


def some_of_each_class(examples: Examples, most: int, seed: int) -> Examples:
    random = np.random.default_rng(seed)
    members = (np.flatnonzero(examples.labels == c) for c in np.unique(examples.labels))
    rows = [row for own in members for row in random.permutation(own)[:most]]
    return examples.take(np.array(rows, np.int64))


@torch.no_grad()
def features_of(network: Network, examples: Examples, title: str, progress: Progress) -> Floats:
    """The examples' features, `(n, width)`."""
    batches = progress.track(examples.batches(BATCH_SIZE), description=title)
    pixels = map(network.preprocessing.batch, batches)
    with kernels_for(network.device):
        return np.concatenate([network(batch)[1].cpu().numpy() for batch in pixels])


@torch.no_grad()
def start_head(network: Network, examples: Examples, seed: int, progress: Progress) -> None:
    """Fits the head on frozen features first, as a random head's gradients would distort them."""
    classes = network.head.out_features
    chosen = some_of_each_class(examples, max(PROBE_IMAGES // classes, 5), seed)
    features = features_of(network, chosen, "Starting the head", progress)
    scale = float(np.sqrt(features.var(axis=0).mean())) or 1.0
    probe = LogisticRegression(max_iter=300, class_weight="balanced")
    with one_blas_thread():
        # The same as C = 0.02, a parameter that scikit-learn 1.10 deprecates.
        probe.fit(features / scale, chosen.labels, sample_weight=np.full(len(chosen), 0.02))
    weight, bias = probe.coef_ / scale, probe.intercept_
    if classes == 2:  # scikit-learn gives one row of log-odds.
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    network.head.weight.copy_(torch.from_numpy(weight))
    network.head.bias.copy_(torch.from_numpy(bias))
