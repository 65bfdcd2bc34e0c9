"""How known and unknown images are mixed before a score is judged on them."""

from typing import Literal

import numpy as np

from trustlora.decision.arrays import Flags, Floats

Mixture = Literal["fixed", "paper"]

_UNKNOWN_SHARE = 0.2


def mixture_weights(mixture: Mixture, known: Flags, unknown: Flags, wrong: Flags) -> Floats:
    """`(n,)` row weights. Weighting uses every unknown image, where sampling would waste some.

    `fixed` is 80% known and 20% unknown. `paper` has as many unknown images as wrong known ones
    (arXiv 2504.14545), so it differs from model to model.
    """
    total = known.sum() * _UNKNOWN_SHARE / (1 - _UNKNOWN_SHARE)
    if mixture == "paper":
        total = np.count_nonzero(known & wrong)
    return known + unknown * total / max(int(unknown.sum()), 1)
