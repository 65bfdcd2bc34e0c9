"""Why a rule has no threshold, and what would get more accepted, in words."""

import math
from collections.abc import Sequence

import numpy as np

from trustlora.decision import certify
from trustlora.decision.audited import AuditedLabels
from trustlora.decision.curve import Sample
from trustlora.decision.decider import Decider
from trustlora.decision.rule import Rule
from trustlora.decision.scorer import LOWEST_SCORE
from trustlora.decision.table import Table
from trustlora.decision.thresholds import (
    estimate_risk,
    significance,
    smallest_certifiable_risk,
    threshold_for_risk,
    why_no_evidence,
)
from trustlora.decision.traffic import Kind
from trustlora.errors import some

_MOST_CLASSES, _FEWEST_ERRORS = 3, 3
_OUT_OF_PROPORTION = 1.3


def explain_refusal(
    table: Table, rule: Rule, labels: Sequence[str], audited: AuditedLabels | None = None
) -> str:
    """Why a rule has no threshold, and what would get one."""
    if table.is_empty and not audited:
        return (
            "The model has seen no images, so there is nothing to set a threshold by. Give some to "
            "`trustlora calibrate`, or recalibrate the tenant from audited labels. Until then, set "
            "a plain `threshold`, or set allow_estimate to true and have every answer rejected."
        )
    chance, field, subject = significance(table, rule, audited), "max_risk", ""
    for label, part in rule.parts(len(labels))[0].items():
        if threshold_for_risk(table, part, audited, chance).score is None:
            rule, field, subject = part, "label_risks", f" for {some([labels[label]])}"
            break
    everything = audited.sample(rule) if audited else table.everything(rule)
    if rule.name == "coverage":
        return (
            f"coverage {rule.value:g} cannot be reached: only "
            f"{_coverage(everything, LOWEST_SCORE):.1%} of the answers have one of accept_labels. "
            "Lower it, or add labels."
        )
    opening = f"{field} {rule.value:g}{subject} cannot be certified for this mix and traffic."
    can_estimate = estimate_risk(everything, rule.value) is not None
    other_way = ", or set allow_estimate to true for a threshold with no bound" * can_estimate
    if audited:
        return f"{opening} {_labels_needed(audited, rule, chance)} Raise {field}{other_way}."
    if cause := why_no_evidence(table, rule):
        if not can_estimate:
            opening += " No threshold reaches that risk even on the calibration images: raise it."
        return f"{opening} {cause}{other_way}."
    size, best = len(table.certifying(rule)), smallest_certifiable_risk(table, rule, chance)
    images = int(np.count_nonzero(table.kinds != Kind.CORRUPTED))
    sentences = [
        opening,
        f"Of its {images:,} calibration images {size:,} can be used, which certify",
    ]
    sentences.append(f"{best:g} at best." if best else "no risk at all.")
    if rule.traffic.classes:
        sentences.append("The class that is scarcest for its share in traffic.classes limits them.")
    sentences += _scarce_unknowns(table, rule)
    if needed := certify.images_to_certify(everything, rule.value, chance):
        # The draw has already failed at its present size, whatever the estimate says.
        needed = max(needed, math.ceil(1.5 * size))
        # Further images would be divided as these were, so only that share of them counts.
        in_all = math.ceil(needed * images / size) if size else needed
        sentences.append(f"It would take about {_roughly(in_all)} images in all.")
        if needed <= 2 * size and not subject and (twice := _likely(everything, 2 * size, rule)):
            sentences.append(f"Twice as many as now would accept about {twice:.0%}.")
    else:
        sentences.append("More images would not help: no threshold reaches that risk.")
    return " ".join(
        [*sentences, *_hardest_classes(table, rule, labels), f"Raise {field}{other_way}."]
    )


def what_would_help(decider: Decider, labels: Sequence[str]) -> list[str]:
    """Sentences on what twice the calibration images would gain, and on where the errors are."""
    table, rule = decider.table, decider.rule
    if rule.name != "max_risk" or table.is_empty:
        return []
    if cause := why_no_evidence(table, rule):
        return [f"{cause}.", *_hardest_classes(table, rule, labels)]
    everything, size = table.everything(rule), len(table.certifying(rule))
    now, twice = decider.expected_coverage, _likely(everything, 2 * size, rule)
    most = _coverage(everything, estimate_risk(everything, rule.value))
    if not twice:
        gain = f"Twice the calibration images would not certify {rule.value:g} either."
    elif decider.threshold.standing != "certified":
        # An estimate spends its whole budget, so it is no yardstick for a certificate.
        gain = (
            f"Twice the calibration images would likely certify it, and accept about {twice:.0%}."
        )
    elif (points := round(100 * (twice - now))) < 1:
        gain = "Twice the calibration images would accept no more."
    else:
        gain = (
            f"Twice the calibration images would accept about {points} in 100 more. Beyond about "
            f"{most:.0%} it takes a better model."
        )
    return [gain, *_scarce_unknowns(table, rule), *_hardest_classes(table, rule, labels)]


def _scarce_unknowns(table: Table, rule: Rule) -> list[str]:
    known, _, unknown = np.bincount(table.kinds[table.certifies], minlength=len(Kind)).tolist()
    if rule.traffic.classes or not rule.traffic.is_short_of_unknowns(known, unknown):
        return []
    return ["The unknown-class images are the scarce ones, so add those first."]


def _hardest_classes(table: Table, rule: Rule, labels: Sequence[str]) -> list[str]:
    """The true classes with more than their share of the errors that a threshold must avoid."""
    sample = table.everything(rule)
    errors = sample.wrong & (sample.scores > -np.inf) & (table.labels >= 0) & (sample.weights > 0)
    if not errors.any():
        return []
    known = table.labels >= 0
    counts = np.bincount(table.labels[errors], minlength=len(labels))
    blame, usual = (
        np.bincount(table.labels[rows], sample.weights[rows], len(labels))
        / sample.weights[rows].sum()
        for rows in (errors, known)
    )
    is_hard = (counts >= _FEWEST_ERRORS) & (blame >= _OUT_OF_PROPORTION * usual)
    hardest = [n for n in np.argsort(-blame, kind="stable") if is_hard[n]][:_MOST_CLASSES]
    named = []
    for number in hardest:
        taken_for = np.bincount(table.predicted[errors & (table.labels == number)]).argmax()
        own, other = some([labels[number]]), some([labels[int(taken_for)]])
        named.append(f"{own} ({blame[number]:.0%} of the mix-ups, most often with {other})")
    return [f"What holds it back: {', '.join(named)}."] if named else []


def _labels_needed(audited: AuditedLabels, rule: Rule, chance: float) -> str:
    cause = f"The tenant's {len(audited):,} audited labels do not prove it"
    sample = audited.at_worst(audited.sample(rule), rule)
    # Room for the stricter test that the next try gets.
    if needed := certify.images_to_certify(sample, rule.value, chance / certify.STARTS / 5):
        more = max(needed - len(audited), len(audited) // 2)
        return f"{cause}: it would take about {_roughly(more)} more."
    return f"{cause}, and more would not help: no threshold reaches that risk."


def _likely(evidence: Sample, size: int, rule: Rule) -> float:
    return _coverage(evidence, certify.likely_threshold(evidence, size, rule.value))


def _coverage(sample: Sample, cut: float | None) -> float:
    return 0.0 if cut is None else float(sample.coverage_and_risk(np.array([cut]))[0][0])


def _roughly(count: int) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"
