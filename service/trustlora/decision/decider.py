"""Logits and features in; a label, accepted or rejected, out."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.decision.audited import AuditedLabels
from trustlora.decision.confidence import Confidence
from trustlora.decision.rule import Rule
from trustlora.decision.table import Table
from trustlora.decision.thresholds import Threshold, find_threshold
from trustlora.decision.traffic import Kind

Reason = Literal["uncertain", "unknown", "label", "drift", "uncalibrated"]

# A tenant that expects no unknowns should still be told of a glaring one.
_LEAST_SHARE = 0.001


@dataclass(frozen=True)
class Verdict:
    label: int
    score: float
    confidence: float
    reason: Reason | None
    """None for an accepted answer."""


class Decider:
    def __init__(
        self,
        table: Table,
        rule: Rule,
        audited: AuditedLabels | None = None,
        *,
        rejects_all: bool = False,
    ) -> None:
        """With `audited` labels the table gives the score, and they give the threshold."""
        self.table = table
        self.rule = rule
        self.audited = audited
        any_label = replace(rule, accept_labels=None)
        usual = table.everything(any_label)
        sample = unlimited = audited.sample(any_label) if audited else usual
        if rule.accept_labels is not None:
            sample = audited.sample(rule) if audited else table.everything(rule)
        self._confidence = Confidence.fit(
            unlimited if audited and audited.can_fit_confidence else usual
        )
        self.threshold = Threshold(None, "none")
        if not rejects_all:
            self.threshold = find_threshold(table, rule, sample, self._confidence, audited)
        cut = math.inf if self.threshold.score is None else self.threshold.score
        coverage, _ = sample.coverage_and_risk(np.array([cut]))
        self.expected_coverage = min(float(coverage[0]), 1.0)
        mix_ups = float(usual.weights @ (usual.wrong & (table.kinds != Kind.UNKNOWN)))
        odds = max(rule.traffic.unknown, _LEAST_SHARE) / max(mix_ups, _LEAST_SHARE)
        self._unknown_prior = math.log(odds)

    def decide(self, *outputs: Floats) -> list[Verdict]:
        scores, evidence = self.table.scorer(self.rule.score, *outputs)
        labels = outputs[0].argmax(axis=1)
        columns = labels, scores, self._confidence.of(scores), evidence, self.rule.allows(labels)
        return [
            Verdict(int(label), float(score), float(confidence), self._reason(score, unknown, ok))
            for label, score, confidence, unknown, ok in zip(*columns, strict=True)
        ]

    def _reason(self, score: float, unknown_evidence: float, is_allowed: bool) -> Reason | None:
        if self.threshold.score is None:
            return "uncalibrated"
        if score >= self.threshold.score:
            return None if is_allowed else "label"
        return "unknown" if unknown_evidence + self._unknown_prior > 0 else "uncertain"
