"""Held-out images and a mix in; a table of scores out."""

from collections.abc import Callable
from itertools import islice

import numpy as np

from trustlora.calibration.held_out import HeldOut
from trustlora.decision.arrays import Floats
from trustlora.decision.scores import fit_scorer
from trustlora.decision.table import Table
from trustlora.decision.traffic import Traffic
from trustlora.engine.torch_backend import TorchBackend
from trustlora.lora.mix import COVARIATE, SEMANTIC, Mix, coefficients

_BATCH_SIZE = 16


def standard_mixes(alpha_step: float) -> dict[str, dict[str, float]]:
    """The mixes that a model ships tables for, by file name: the dial, and each negation."""
    alphas = {0.5, 1.0, *(round(float(a), 2) for a in np.arange(0, 1, alpha_step))}
    # The default α first: it is the table that everything else falls back on.
    ordered = sorted(alphas, key=lambda alpha: (alpha != 0.5, alpha))
    mixes = {f"alpha-{alpha:.2f}": coefficients(alpha) for alpha in ordered}
    for name in (SEMANTIC, COVARIATE):
        mixes[f"negate-{name}"] = coefficients(0.5, negate=[name])
    return mixes


def run_held_out(
    backend: TorchBackend, mix: Mix, held_out: HeldOut, advance: Callable[[int], None]
) -> tuple[Floats, Floats]:
    """Logits and features for every row."""
    views, outputs = held_out.views(), []
    while batch := list(islice(views, _BATCH_SIZE)):
        outputs.append(backend.run(mix, backend.network.preprocessing.batch(batch)))
        advance(len(batch))
    logits, features = zip(*outputs, strict=True)
    return np.concatenate(logits), np.concatenate(features)


def make_table(
    mix: Mix,
    chosen: dict[str, float],
    held_out: HeldOut,
    outputs: tuple[Floats, Floats],
    traffic: Traffic,
) -> Table:
    logits, features = outputs
    fits = ~held_out.certifies
    labels, kinds, pictures = held_out.labels[fits], held_out.kinds[fits], held_out.pictures[fits]
    scorer, own_scores = fit_scorer(logits[fits], features[fits], labels, kinds, pictures, traffic)
    fused = scorer("fused", logits, features)[0]
    fused[fits] = own_scores
    return Table(
        mix=mix.id,
        coefficients=chosen,
        real_unknowns=held_out.real_unknowns,
        draw_seed=held_out.draw_seed,
        scorer=scorer,
        kinds=held_out.kinds,
        certifies=held_out.certifies,
        labels=held_out.labels,
        predicted=logits.argmax(axis=1),
        fused=fused.astype(np.float32),
        msp=scorer("msp", logits, features)[0].astype(np.float32),
    )
