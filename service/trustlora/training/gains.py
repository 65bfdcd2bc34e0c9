"""What each adapter gained over the base, on the held-out images."""

import numpy as np
from scipy.stats import rankdata

from trustlora.decision.arrays import Floats
from trustlora.decision.table import Table
from trustlora.decision.traffic import Kind


def describe_gains(base: Table, covariate: Table, semantic: Table) -> str:
    """A line for each adapter at full strength. The tables must have the same images."""
    right = [~table.wrong[table.kinds == Kind.CORRUPTED] for table in (base, covariate)]
    ranked = list(map(_known_images_above, (base, semantic)))
    unknowns = "unknown classes" if base.real_unknowns else "stand-ins for unknown classes"
    return "\n".join(
        [
            _compare("covariate", "accuracy on corrupted images", *right),
            _compare("semantic", f"AUROC against {unknowns}", *ranked, paired=base.real_unknowns),
        ]
    )


def _known_images_above(table: Table) -> Floats:
    """For each unknown image, the share of clean ones that score higher. The mean is the AUROC."""
    known, unknown = (table.scores["fused"][table.kinds == k] for k in (Kind.CLEAN, Kind.UNKNOWN))
    below = rankdata(np.concatenate([unknown, known]))[: len(unknown)] - rankdata(unknown)
    return 1 - below / len(known)


def _compare(name: str, measure: str, before: Floats, after: Floats, *, paired: bool = True) -> str:
    before, after = (100 * own.astype(float) for own in (before, after))
    variance = np.var(after - before) if paired else np.var(after) + np.var(before)
    gain, margin = after.mean() - before.mean(), 1.96 * np.sqrt(variance / len(after))
    verdict = "gained nothing" if gain <= 0 else "gained" if gain > margin else "may have gained"
    return (
        f"The {name} adapter {verdict}: {measure} went from {before.mean():.1f} to "
        f"{after.mean():.1f} ({gain:+.1f} ± {margin:.1f})."
    )
