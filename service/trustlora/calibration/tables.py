"""Held-out images and a mix in; a table of scores out."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice

import numpy as np

from trustlora.calibration.held_out import HeldOut, Role
from trustlora.datasets.duplicates import fingerprint
from trustlora.decision.arrays import Floats
from trustlora.decision.scorer import fit_scorer
from trustlora.decision.table import Table
from trustlora.errors import InvalidInput
from trustlora.images.preprocess import Pixels
from trustlora.lora.adapter import trained_on
from trustlora.lora.mix import COVARIATE, SEMANTIC, Mix, coefficients
from trustlora.model.folder import Model

Outputs = tuple[Floats, Floats]
"""Logits and features."""

BASE_ALONE: dict[str, dict[str, float]] = {"base": {}}
"""The one mix of a model with no adapters."""


def dial_mixes(alpha_step: float) -> dict[str, dict[str, float]]:
    """By file name. The default α is first: it is the table that all else falls back on."""
    alphas = {0.5, 1.0, *(round(float(a), 2) for a in np.arange(0, 1, alpha_step))}
    ordered = sorted(alphas, key=lambda alpha: (alpha != 0.5, alpha))
    return {f"alpha-{alpha:.2f}": coefficients(alpha) for alpha in ordered}


def standard_mixes(alpha_step: float) -> dict[str, dict[str, float]]:
    """The mixes that a model ships tables for: the dial, and each negation."""
    negations = {
        f"negate-{name}": coefficients(0.5, negate=[name]) for name in (SEMANTIC, COVARIATE)
    }
    return dial_mixes(alpha_step) | negations


def dial_alphas(tables: Mapping[str, Table]) -> list[float]:
    """The values of α that have one of these tables."""
    chosen = [table.coefficients for table in tables.values()]
    return sorted(c[SEMANTIC] for c in chosen if c and c == coefficients(c[SEMANTIC]))


def all_finite(logits: Floats, features: Floats) -> bool:
    return bool(np.isfinite(logits).all() and np.isfinite(features).all())


def run_in_batches(
    run: Callable[[list[Pixels]], Outputs], views: Iterable[Pixels], size: int
) -> Outputs:
    waiting, outputs = iter(views), []
    while batch := list(islice(waiting, size)):
        outputs.append(run(batch))
    logits, features = map(np.concatenate, zip(*outputs, strict=True))
    if not all_finite(logits, features):
        raise InvalidInput("The mix overflows the network: its outputs are not finite.")
    return logits, features


def _was_trained_on(mix: Mix, held_out: HeldOut) -> bool:
    seen = trained_on(adapter for adapter, _ in mix.parts)
    return bool(seen) and not seen.isdisjoint(map(fingerprint, held_out.known + held_out.unknown))


def make_table(
    model: Model, mix: Mix, chosen: dict[str, float], held_out: HeldOut, outputs: Outputs
) -> Table:
    traffic, own = model.manifest.defaults.traffic.mixture(), model.network.head.own_scores
    logits, features = outputs
    fits = held_out.roles == Role.FITS
    rows = (column[fits] for column in (*outputs, held_out.labels, held_out.kinds, held_out.groups))
    scorer, out_of_fold = fit_scorer(
        *rows, traffic=traffic, real_unknowns=held_out.real_unknowns, own_scores=own
    )
    fused = scorer("fused", logits, features)[0]
    fused[fits] = out_of_fold
    return Table(
        mix=mix.id,
        coefficients=chosen,
        real_unknowns=held_out.real_unknowns,
        draw_seed=held_out.draw_seed,
        scorer=scorer,
        kinds=held_out.kinds,
        certifies=held_out.roles == Role.CERTIFIES,
        fits=fits,
        unseen=held_out.unseen and not _was_trained_on(mix, held_out),
        labels=held_out.labels,
        predicted=logits.argmax(axis=1),
        fused=fused.astype(np.float32),
        msp=scorer("msp", logits, features)[0].astype(np.float32),
        own={name: scorer(name, logits, features)[0].astype(np.float32) for name in own},
    )
