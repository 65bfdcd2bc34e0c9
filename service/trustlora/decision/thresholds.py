"""A rule's threshold on one table, and how far that threshold can be trusted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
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

_RIGHT_GIVEN_UP = 0.005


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
        return threshold_for_risk(table, rule, audited, significance(table, rule, audited))

    (named, rest), chance = rule.parts(table.classes), significance(table, rule, audited)
    own = {label: threshold_for_risk(table, part, audited, chance) for label, part in named.items()}
    by_class = {label: found.score for label, found in own.items() if found.score is not None}
    if len(by_class) < len(own):
        return Threshold(None, "none")
    others = threshold_for_risk(table, rest, audited, chance) if rest else Threshold(None, "none")
    is_estimate = any(found.standing == "estimated" for found in (others, *own.values()))
    # Other classes that are too rare to prove anything go to people, which keeps every budget.
    score = HIGHEST_SCORE if others.score is None else others.score
    return Threshold(score, "estimated" if is_estimate else "certified", by_class)


def significance(table: Table, rule: Rule, audited: AuditedLabels | None) -> float:
    """The significance level of each of a rule's tests, which share the chance of a failure."""
    whole = audited.failure_chance if audited else certify.FAILURE_CHANCE
    if not rule.label_risks:
        return whole
    named, rest = rule.parts(table.classes)
    return whole / (len(named) + (rest is not None))


def _for_coverage(table: Table, rule: Rule, audited: AuditedLabels | None) -> Threshold:
    everything = audited.sample(rule) if audited else table.everything(rule)
    sample = audited.at_worst(everything, rule) if audited else table.certifying(rule)
    score = certify.certify_coverage(sample, rule.value, significance(table, rule, audited))
    is_evidence = audited is not None or why_no_evidence(table, rule) is None
    if (rule.value == 1 and rule.accept_labels is None) or (is_evidence and score > LOWEST_SCORE):
        return Threshold(score, "certified")
    guess = estimate_coverage(everything, rule.value)
    return Threshold(guess, "none" if guess is None else "estimated")


def threshold_for_risk(
    table: Table, rule: Rule, audited: AuditedLabels | None, chance: float
) -> Threshold:
    everything = audited.sample(rule) if audited else table.everything(rule)
    if audited:
        guide, rest = table.everything(rule), everything
        if table.is_empty:
            guide, rest = audited.guide_and_rest(rule)
        proved = certify.certify_shifted_risk(
            guide, audited.at_worst(rest, rule), rule.value, chance, tight=audited.is_tight
        )
    else:
        proved = _certifier(table, rule)(rule.value, chance)
    if proved is not None and (audited or why_no_evidence(table, rule) is None):
        return Threshold(proved, "certified")
    if rule.allow_estimate:
        guess = proved if proved is not None else estimate_risk(everything, rule.value)
        if table.has_left_out and rule.traffic.unknown and not audited:
            guess = _estimate_beside_stand_ins(everything, rule.value)
        if guess is not None:
            return Threshold(guess, "estimated")
    return Threshold(None, "none")


def _estimate_beside_stand_ins(sample: Sample, max_risk: float) -> float | None:
    """As `estimate_risk`, but it stops where the right answers run out.

    Lower thresholds only add errors, and how many depends wholly on how good the stand-ins are.
    """
    if (lowest := estimate_risk(sample, max_risk)) is None:
        return None
    right = (sample.scores >= lowest) & ~sample.wrong
    scores, weights = sample.scores[right], sample.weights[right]
    return float(np.quantile(scores, _RIGHT_GIVEN_UP, weights=weights, method="inverted_cdf"))


def _certifier(table: Table, rule: Rule) -> Callable[[float, float], float | None]:
    """The table's test: from a `max_risk` and a significance level to a proved threshold."""
    if table.is_small:
        return partial(certify.certify_by_rank, table.certifying(rule))
    return partial(certify.certify_risk, table.guide(rule), table.certifying(rule))


def smallest_certifiable_risk(table: Table, rule: Rule, chance: float) -> float | None:
    """The least `max_risk` above the rule's that the table certifies."""
    test, risks = _certifier(table, rule), np.unique(np.geomspace(0.001, 0.99, 200).round(3))
    return next((float(r) for r in risks[risks > rule.value] if test(r, chance) is not None), None)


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
