"""A rule's threshold on one table, and how far that threshold can be trusted."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from trustlora.decision import certify
from trustlora.decision.arrays import Floats, Integers
from trustlora.decision.audited import AuditedLabels
from trustlora.decision.confidence import Confidence
from trustlora.decision.curve import Sample
from trustlora.decision.rule import Rule
from trustlora.decision.scorer import HIGHEST_SCORE, LOWEST_SCORE
from trustlora.decision.table import Table

Calibration = Literal["certified", "estimated", "none"]


@dataclass(frozen=True)
class Threshold:
    """The lowest score to accept, and whether that is certified, estimated or neither."""

    score: float | None
    """None where the rule cannot be kept, so that everything is rejected."""
    standing: Calibration
    by_class: Mapping[int, float] = field(default_factory=dict)
    """The thresholds of the classes with a budget of their own, which `score` is not for."""

    def for_classes(self, predicted: Integers) -> Floats:
        """The lowest score to accept, for an answer of each of these classes."""
        cuts = np.full(len(predicted), np.inf if self.score is None else self.score)
        for label, score in self.by_class.items():
            cuts[predicted == label] = score
        return cuts


def find_threshold(
    table: Table, rule: Rule, confidence: Confidence, audited: AuditedLabels | None
) -> Threshold:
    """The threshold that keeps `rule`, certified where the evidence allows.

    The evidence is the `audited` labels where there are some, and otherwise the table.
    """
    if rule.name == "threshold":
        return Threshold(confidence.score_at(rule.value), "none")
    if table.is_empty and not audited:
        return Threshold(None, "none")
    if rule.name == "coverage":
        return _for_coverage(table, rule, audited)
    if not rule.label_risks:
        return _for_risk(table, rule, audited, _chance(table, rule, audited))

    (named, rest), chance = rule.parts(table.classes), _chance(table, rule, audited)
    own = {label: _for_risk(table, part, audited, chance) for label, part in named.items()}
    by_class = {label: found.score for label, found in own.items() if found.score is not None}
    if len(by_class) < len(own):
        return Threshold(None, "none")
    others = _for_risk(table, rest, audited, chance) if rest else Threshold(None, "none")
    is_estimate = any(found.standing == "estimated" for found in (others, *own.values()))
    # Other classes that are too rare to prove anything go to people, which keeps every budget.
    score = HIGHEST_SCORE if others.score is None else others.score
    return Threshold(score, "estimated" if is_estimate else "certified", by_class)


def _chance(table: Table, rule: Rule, audited: AuditedLabels | None) -> float:
    """The significance level of each of a rule's tests, which share the chance of a failure."""
    whole = audited.failure_chance if audited else certify.FAILURE_CHANCE
    if not rule.label_risks:
        return whole
    named, rest = rule.parts(table.classes)
    return whole / (len(named) + (rest is not None))


def _for_coverage(table: Table, rule: Rule, audited: AuditedLabels | None) -> Threshold:
    everything = audited.sample(rule) if audited else table.everything(rule)
    sample = audited.at_worst(everything, rule) if audited else table.certifying(rule)
    score = certify.certify_coverage(sample, rule.value, _chance(table, rule, audited))
    is_evidence = audited is not None or why_no_evidence(table, rule) is None
    if (rule.value == 1 and rule.accept_labels is None) or (is_evidence and score > LOWEST_SCORE):
        return Threshold(score, "certified")
    guess = estimate_coverage(everything, rule.value)
    return Threshold(guess, "none" if guess is None else "estimated")


def _for_risk(table: Table, rule: Rule, audited: AuditedLabels | None, chance: float) -> Threshold:
    everything = audited.sample(rule) if audited else table.everything(rule)
    if audited:
        guide, rest = table.everything(rule), everything
        if table.is_empty:
            guide, rest = audited.guide_and_rest(rule)
        proved = certify.certify_shifted_risk(
            guide, audited.at_worst(rest, rule), rule.value, chance, tight=audited.is_tight
        )
    else:
        proved = certify.certify_risk(table.guide(rule), table.certifying(rule), rule.value, chance)
    if proved is not None and (audited or why_no_evidence(table, rule) is None):
        return Threshold(proved, "certified")
    if rule.allow_estimate:
        guess = proved if proved is not None else estimate_risk(everything, rule.value)
        if guess is not None:
            return Threshold(guess, "estimated")
    return Threshold(None, "none")


def why_no_evidence(table: Table, rule: Rule) -> str | None:
    """Why no number of images like the table's could certify anything, and the cure."""
    if not table.unseen:
        return (
            "The model, or an adapter in the mix, may have been trained on the calibration images. "
            "Give `trustlora calibrate` images that it never saw,"
            " or recalibrate the tenant from audited labels"
        )
    if not table.real_unknowns and rule.traffic.unknown > 0:
        return (
            "The model was calibrated without real unknown-class images. Give it some with "
            "--unknown or --unknown-class, or set traffic.unknown to 0"
        )
    return None


def explain_refusal(table: Table, rule: Rule, audited: AuditedLabels | None = None) -> str:
    """Why a rule has no threshold, and what would get one."""
    if table.is_empty and not audited:
        return (
            "The model has seen no images, so there is nothing to set a threshold by. Give some to "
            "`trustlora calibrate`, or recalibrate the tenant from audited labels. Until then, set "
            "a plain `threshold`, or set allow_estimate to true and have every answer rejected."
        )
    everything = audited.sample(rule) if audited else table.everything(rule)
    if rule.name == "coverage":
        most = everything.coverage_and_risk(np.array([LOWEST_SCORE]))[0][0]
        return (
            f"coverage {rule.value:g} cannot be reached: only {most:.1%} of the answers have one "
            "of accept_labels. Lower it, or add labels."
        )
    opening = f"max_risk {rule.value:g} cannot be certified for this mix and traffic."
    can_estimate = estimate_risk(everything, rule.value) is not None
    other_way = ", or set allow_estimate to true for a threshold with no bound" * can_estimate
    if audited:
        return f"{opening} {_labels_needed(audited, rule)} Raise max_risk{other_way}."
    if cause := why_no_evidence(table, rule):
        return f"{opening} {cause}{other_way}."
    sample = table.certifying(rule)
    best = certify.smallest_certifiable_risk(table.guide(rule), sample, above=rule.value)
    sentences = [opening, f"Its {len(sample):,} calibration images certify"]
    sentences.append(f"{best:g} at best." if best else "no risk at all.")
    if rule.traffic.classes:
        sentences.append("The class that is scarcest for its share in traffic.classes limits them.")
    if needed := certify.images_to_certify(everything, rule.value):
        # The draw has already failed at its present size, whatever the estimate says.
        needed = max(needed, math.ceil(1.5 * len(sample)))
        sentences.append(f"It would take about {float(f'{needed:.2g}'):,.0f} images.")
    else:
        sentences.append("More images would not help: no threshold reaches that risk.")
    return " ".join([*sentences, f"Raise max_risk{other_way}."])


def _labels_needed(audited: AuditedLabels, rule: Rule) -> str:
    cause = f"The tenant's {len(audited):,} audited labels do not prove it"
    sample = audited.at_worst(audited.sample(rule), rule)
    # Room for the stricter test that the next try gets.
    chance = audited.failure_chance / certify.STARTS / 5
    if needed := certify.images_to_certify(sample, rule.value, chance):
        more = max(needed - len(audited), len(audited) // 2)
        return f"{cause}: it would take about {float(f'{more:.2g}'):,.0f} more."
    return f"{cause}, and more would not help: no threshold reaches that risk."


def estimate_coverage(sample: Sample, coverage: float) -> float | None:
    """The strictest threshold that reaches `coverage` on this sample, with no guarantee."""
    cuts = sample.cuts()
    enough = cuts[sample.coverage_and_risk(cuts)[0] >= coverage - 1e-12]
    return float(enough[0]) if len(enough) else None


def estimate_risk(sample: Sample, max_risk: float) -> float | None:
    """The most lenient threshold within `max_risk` on this sample, with no guarantee."""
    cuts = sample.cuts()
    within = cuts[sample.coverage_and_risk(cuts)[1] <= max_risk]
    return float(within[-1]) if len(within) else None
