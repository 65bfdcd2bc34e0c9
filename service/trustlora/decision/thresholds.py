"""A rule's threshold on one table, and how far that threshold can be trusted."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trustlora.decision import certify
from trustlora.decision.confidence import Confidence
from trustlora.decision.curve import Sample
from trustlora.decision.scores import LOWEST_SCORE, ScoreName
from trustlora.decision.table import Table
from trustlora.decision.traffic import Traffic

RuleName = Literal["max_risk", "coverage", "threshold"]
Standing = Literal["certified", "estimated", "none"]


@dataclass(frozen=True)
class Rule:
    name: RuleName
    value: float
    score: ScoreName
    traffic: Traffic
    allow_estimate: bool = False


@dataclass(frozen=True)
class Threshold:
    score: float | None
    """None where the rule cannot be kept, so that everything is rejected."""
    standing: Standing


def find_threshold(
    table: Table, rule: Rule, everything: Sample, confidence: Confidence
) -> Threshold:
    if rule.name == "threshold":
        return Threshold(confidence.score_at(rule.value), "none")
    sample = table.certifying(rule.score, rule.traffic)
    is_evidence = _can_certify(table, rule.traffic)

    if rule.name == "coverage":
        score = certify.certify_coverage(sample, rule.value)
        if rule.value == 1 or (is_evidence and score > LOWEST_SCORE):
            return Threshold(score, "certified")
        return Threshold(_estimate_coverage(everything, rule.value), "estimated")

    proved = certify.certify_risk(table.guide(rule.score, rule.traffic), sample, rule.value)
    if proved is not None and is_evidence:
        return Threshold(proved, "certified")
    if rule.allow_estimate:
        guess = proved if proved is not None else _estimate_risk(everything, rule.value)
        if guess is not None:
            return Threshold(guess, "estimated")
    return Threshold(None, "none")


def explain_refusal(table: Table, rule: Rule) -> str:
    """Why a `max_risk` has no threshold, and what would get one."""
    opening = f"max_risk {rule.value:g} cannot be certified for this mix and traffic."
    if not _can_certify(table, rule.traffic):
        return (
            f"{opening} The model was calibrated without real unknown-class images. Fit it with "
            "--unknown, set traffic.unknown to 0, or set allow_estimate to true."
        )
    sample = table.certifying(rule.score, rule.traffic)
    everything = table.everything(rule.score, rule.traffic)
    guide = table.guide(rule.score, rule.traffic)
    best = certify.smallest_certifiable_risk(guide, sample, above=rule.value)
    sentences = [opening, f"Its {len(sample):,} calibration images certify"]
    sentences.append(f"{best:g} at best." if best else "no risk at all.")
    if needed := certify.images_to_certify(everything, rule.value):
        # The draw has already failed at its present size, whatever the estimate says.
        needed = max(needed, math.ceil(1.5 * len(sample)))
        sentences.append(f"It would take about {float(f'{needed:.2g}'):,.0f} images.")
    else:
        sentences.append("More images would not help: no threshold reaches that risk.")
    can_estimate = _estimate_risk(everything, rule.value) is not None
    other_way = ", or set allow_estimate to true for a threshold with no bound" * can_estimate
    return " ".join([*sentences, f"Raise max_risk{other_way}."])


def _can_certify(table: Table, traffic: Traffic) -> bool:
    return table.real_unknowns or traffic.unknown == 0


def _estimate_coverage(sample: Sample, coverage: float) -> float:
    cuts = sample.cuts()
    enough = sample.coverage_and_risk(cuts)[0] >= coverage - 1e-12
    return float(cuts[np.argmax(enough)])


def _estimate_risk(sample: Sample, max_risk: float) -> float | None:
    cuts = sample.cuts()
    within = cuts[sample.coverage_and_risk(cuts)[1] <= max_risk]
    return float(within[-1]) if len(within) else None
