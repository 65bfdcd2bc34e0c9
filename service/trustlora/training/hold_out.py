"""How many images to keep from training, and which."""

import math

import numpy as np

from trustlora.calibration.held_out import CERTIFYING_SHARE
from trustlora.datasets.views import Examples
from trustlora.decision.certify import fewest_accepted

_USUAL_SHARE = 0.375
_LARGEST_SHARE = 0.6
_SCARCE = 300
# With this many errors within the budget, a certificate gives up only a few points of coverage.
_AMPLE_ERRORS = 100
# A large set can spare a tenth, which lets tenants ask for less risk later.
_SPARE_SHARE = 0.1
_MOST_SPARE = 20_000


def ample_size(images: int, max_risk: float) -> int:
    """The number of calibration images beyond which more would gain little."""
    for_the_risk = _AMPLE_ERRORS / max_risk / CERTIFYING_SHARE
    return math.ceil(max(for_the_risk, min(_SPARE_SHARE * images, _MOST_SPARE)))


def calibration_size(images: int, max_risk: float) -> int:
    """How many of `images` to hold out for calibration.

    It is more than the usual share only where that brings `max_risk` within reach.
    """
    flawless = fewest_accepted(max_risk) / CERTIFYING_SHARE
    # With few images, the certificate's margin costs more than the accuracy that they would buy.
    usual = max(_USUAL_SHARE * images, min(images / 2, _SCARCE))
    size = min(ample_size(images, max_risk), usual)
    if flawless <= _LARGEST_SHARE * images:
        # Three times the bare minimum leaves room for a few errors and for rejections.
        size = max(size, min(3 * flawless, _LARGEST_SHARE * images))
    return round(size)


def hold_out(examples: Examples, share: float, seed: int) -> tuple[Examples, Examples]:
    """Splits examples into (kept, held out), with about `share` of each class held out.

    Groups stay whole, and each class keeps an image.
    """
    random = np.random.default_rng(seed)
    _, leaders, groups = np.unique(examples.groups, return_index=True, return_inverse=True)
    _, classes, kept = np.unique(examples.labels, return_inverse=True, return_counts=True)
    members = np.split(classes[np.argsort(groups, kind="stable")], np.bincount(groups).cumsum())
    held = np.zeros(len(leaders), bool)
    owed = 0.0  # Carried from class to class, so that rare classes are held out as often.
    for number in range(len(kept)):
        own = np.flatnonzero(classes[leaders] == number)
        owed += share * sum(len(members[group]) for group in own)
        for group in random.permutation(own):
            present, counts = np.unique(members[group], return_counts=True)
            if len(members[group]) <= 2 * owed and (kept[present] > counts).all():
                held[group] = True
                kept[present] -= counts
                owed -= len(members[group])
    return examples.take(~held[groups]), examples.take(held[groups])
