"""The `semantic` adapter: favour no class on an image of none of them (arXiv 2504.14545).

loss = CE(known) + 0.5·CE(outliers, uniform), which is outlier exposure.
"""

from torch import Tensor
from torch.nn import functional

from trustlora.datasets.views import Examples
from trustlora.images.preprocess import Pixels
from trustlora.model.network import Network
from trustlora.training.augment import shift_and_flip
from trustlora.training.loop import Batch, rows_at

_OUTLIER_WEIGHT = 0.5
OUTLIERS_PER_KNOWN = 0.75


def uniform_cross_entropy(logits: Tensor) -> Tensor:
    return -logits.log_softmax(-1).mean()


def outlier_views(outliers: Examples, seed: int, batch: Batch) -> list[Pixels]:
    position, length = (int(n * OUTLIERS_PER_KNOWN) for n in (batch.position, len(batch.views)))
    chosen = outliers.take(rows_at(position, length, len(outliers), seed))
    # The same augmentation as the known images, or its traces would give the outliers away.
    return [shift_and_flip(view, batch.random) for view in chosen]


def exposure_loss(logits: Tensor) -> Tensor:
    return _OUTLIER_WEIGHT * uniform_cross_entropy(logits)


def semantic_loss(network: Network, outliers: Examples, seed: int, batch: Batch) -> Tensor:
    views = outlier_views(outliers, seed, batch)
    logits = network(network.preprocessing.batch(batch.views + views))[0]
    known, unknown = logits.split([len(batch.views), len(views)])
    return functional.cross_entropy(known, batch.labels) + exposure_loss(unknown)
