"""Which mixes get a calibration table, and how one is made from held-out images."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from trustlora.calibration.held_out import HeldOut, Role
from trustlora.datasets.duplicates import fingerprint
from trustlora.decision.arrays import Floats, Integers
from trustlora.decision.left_out import evenly_by_score, without_own_class
from trustlora.decision.scorer import Scorer, compute_score, fit_scorer
from trustlora.decision.table import Table
from trustlora.decision.traffic import Kind
from trustlora.engine.jobs import are_finite
from trustlora.errors import InvalidInput
from trustlora.images.preprocess import Pixels
from trustlora.lora.adapter import trained_on
from trustlora.lora.mix import COVARIATE, SEMANTIC, Mix, coefficients
from trustlora.model.folder import ModelInfo

Outputs = tuple[Floats, ...]
"""Arrays with a row for each image. A network's are logits, features, then the head's scores."""

BASE_ALONE: dict[str, dict[str, float]] = {"base": {}}
"""The one mix of a model with no adapters."""


def dial_mixes(alpha_step: float) -> dict[str, dict[str, float]]:
    """The coefficients at each step of α, by their table's file name.

    The default α is first: it is the table that all else falls back on.
    """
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


def run_in_batches(
    run: Callable[[list[Pixels]], Outputs], views: Iterable[Pixels], size: int
) -> Outputs:
    """Runs `size` views at a time and joins the outputs, which must be finite."""
    waiting, batches = iter(views), []
    while batch := list(islice(waiting, size)):
        batches.append(run(batch))
    outputs = tuple(map(np.concatenate, zip(*batches, strict=True)))
    if not are_finite(outputs):
        raise InvalidInput("The mix overflows the network: its outputs are not finite.")
    return outputs


def _was_trained_on(mix: Mix, held_out: HeldOut) -> bool:
    seen = trained_on(adapter for adapter, _ in mix.parts)
    return bool(seen) and not seen.isdisjoint(map(fingerprint, held_out.known + held_out.unknown))


class ScorerRows(NamedTuple):
    """The images that a scorer is fitted on, as `fit_scorer` takes them."""

    logits: Floats
    features: Floats
    labels: Integers
    kinds: Integers
    groups: Integers


def make_table(
    model: ModelInfo,
    mix: Mix,
    chosen: dict[str, float],
    held_out: HeldOut,
    outputs: Outputs,
    more: ScorerRows | None = None,
) -> Table:
    """The table of `mix`, from the network's `outputs` on every row of `held_out`.

    `more` images also fit the scorer, and get no row.
    """
    fits = held_out.roles == Role.FITS
    rows = [c[fits] for c in (*outputs[:2], held_out.labels, held_out.kinds, held_out.groups)]
    if more:
        rows = list(map(np.concatenate, zip(rows, more, strict=True)))
    # A class that `improve` added is in none of the held-out images.
    first = next(iter(model.tables.values()), None)
    scorer, out_of_fold = fit_scorer(
        *rows,
        traffic=model.manifest.defaults.traffic.mixture(),
        real_unknowns=held_out.real_unknowns,
        head_scores=model.head.score_names,
        other_means=first.scorer.means if first else None,
        minds_mix_ups=held_out.edition > 1,
    )
    if held_out.edition > 1 and not (held_out.real_unknowns or model.head.score_names):
        outputs, replaced = (
            _with_left_out_classes(scorer, held_out, outputs),
            held_out.kinds == Kind.UNKNOWN,
        )
    else:
        replaced = np.zeros(len(fits), bool)
    batch = scorer.batch(*outputs)
    batch.signals[fits & ~replaced] = out_of_fold[: fits.sum()][~replaced[fits]]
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
        predicted=batch.logits.argmax(axis=1),
        scores={name: compute_score(name, batch).astype(np.float32) for name in scorer.names},
        is_small=held_out.is_small,
        has_left_out=bool(replaced.any()),
    )


def _with_left_out_classes(scorer: Scorer, held_out: HeldOut, outputs: Outputs) -> Outputs:
    """The outputs, with known images that lack their class in the made-up unknowns' rows."""
    count, (logits, features) = len(held_out.known), outputs
    lacking = without_own_class(logits[:count], held_out.known.labels)
    rows = evenly_by_score(scorer("fused", lacking, features[:count])[0], len(held_out.unknown))
    # Their roles go by position, and must not follow their scores.
    rows = np.random.default_rng(held_out.seed).permutation(rows)
    return (
        np.concatenate([logits[: 2 * count], lacking[rows]]),
        np.concatenate([features[: 2 * count], features[rows]]),
    )
