"""Picks the α that serves a rule best.

It reads no score or error of an image that certifies, so the chosen α's certificate is as good as
that of an α fixed beforehand.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trustlora.decision.certify import likely_threshold
from trustlora.decision.confidence import Confidence
from trustlora.decision.rule import Rule
from trustlora.decision.table import Table
from trustlora.decision.thresholds import estimate_coverage, estimate_risk, why_no_evidence


@dataclass(frozen=True)
class Point:
    """What a rule is expected to accept, and at what risk, at one α."""

    alpha: float
    expected_coverage: float
    expected_risk: float | None
    """None where nothing would be accepted."""


def tuning_curve(tables: Mapping[float, Table], rule: Rule) -> list[Point]:
    """A point for each α, in order, from its table."""
    curve = [_point(alpha, tables[alpha], rule, must_certify=True) for alpha in sorted(tables)]
    if rule.allow_estimate and not any(point.expected_coverage for point in curve):
        return [_point(alpha, tables[alpha], rule, must_certify=False) for alpha in sorted(tables)]
    return curve


def best_point(curve: Sequence[Point], rule: Rule, present_alpha: float) -> Point:
    """The point that accepts most, or under a `coverage` rule errs least. A tie moves α least."""

    def cost(point: Point) -> tuple[float, float]:
        risk = 1.0 if point.expected_risk is None else point.expected_risk
        loss = risk if rule.name == "coverage" else -point.expected_coverage
        return loss, abs(point.alpha - present_alpha)

    return min(curve, key=cost)


def _point(alpha: float, table: Table, rule: Rule, *, must_certify: bool) -> Point:
    guide = table.guide(rule)
    cut: float | None = None
    if rule.name == "threshold":
        cut = Confidence.fit(table.guide(replace(rule, accept_labels=None))).score_at(rule.value)
    elif rule.name == "coverage":
        cut = estimate_coverage(guide, rule.value)
    elif not must_certify:
        cut = estimate_risk(guide, rule.value)
    elif why_no_evidence(table, rule) is None:
        cut = likely_threshold(guide, len(table.certifying(rule)), rule.value)
    if cut is None:
        return Point(alpha, 0.0, None)
    coverage, risk = (round(float(v[0]), 4) for v in guide.coverage_and_risk(np.array([cut])))
    return Point(alpha, coverage, risk if coverage else None)
