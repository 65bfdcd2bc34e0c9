"""The decider, which turns the network's outputs into labels that are accepted or rejected."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from trustlora.decision.arrays import Flags, Floats, Integers
from trustlora.decision.audited import AuditedLabels
from trustlora.decision.confidence import Confidence
from trustlora.decision.rule import Rule
from trustlora.decision.table import Table
from trustlora.decision.thresholds import Threshold, find_threshold
from trustlora.decision.traffic import Kind

Reason = Literal["uncertain", "unknown", "label", "drift", "broken", "uncalibrated"]

# A tenant that expects no unknowns should still be told of a glaring one.
_LEAST_SHARE = 0.001


@dataclass(frozen=True)
class Decisions:
    """The decisions for n images."""

    labels: Integers
    """(n,) The predicted class's number."""
    scores: Floats
    """(n,)"""
    confidences: Floats
    """(n,) The estimated chance that the label is right."""
    reasons: list[Reason | None]
    """(n,) None for an accepted answer."""

    @property
    def accepted(self) -> Flags:
        return np.array([reason is None for reason in self.reasons], bool)


NO_DECISIONS = Decisions(np.zeros(0, int), np.zeros(0), np.zeros(0), [])


class Decider:
    """One rule's threshold on one table, found once and then applied to every request.

    With `audited` labels the table gives the score, and they give the threshold.
    """

    def __init__(
        self,
        table: Table,
        rule: Rule,
        audited: AuditedLabels | None = None,
        *,
        rejects_all: bool = False,
    ) -> None:
        self.table = table
        self.rule = rule
        self.audited = audited
        any_label = replace(rule, accept_labels=None)
        usual = table.everything(any_label)
        sample = audited.sample(any_label) if audited else usual
        self._confidence = Confidence.fit(
            sample if audited and audited.can_fit_confidence else usual
        )
        self.threshold = Threshold(None, "none")
        if not rejects_all:
            self.threshold = find_threshold(table, rule, self._confidence, audited)
        accepted = self.accepts(sample.scores, (audited or table).predicted)
        self.expected_coverage = min(
            float(sample.weights @ accepted / max(sample.weights.sum(), 1e-300)), 1.0
        )
        mix_ups = float(usual.weights @ (usual.wrong & (table.kinds != Kind.UNKNOWN)))
        odds = max(rule.traffic.unknown, _LEAST_SHARE) / max(mix_ups, _LEAST_SHARE)
        self._unknown_prior = math.log(odds)

    def decide(self, *outputs: Floats) -> Decisions:
        """Decides on the network's outputs: logits (n, classes), features (n, width), and so on."""
        scores, evidence = self.table.scorer(self.rule.score, *outputs)
        labels = outputs[0].argmax(axis=1)
        passes = scores >= self.threshold.for_classes(labels)
        reasons = list(map(self._reason, passes, evidence, self.rule.allows(labels)))
        return Decisions(labels, scores, self._confidence.of(scores), reasons)

    def accepts(self, scores: Floats, predicted: Integers) -> Flags:
        """Whether it would accept answers with these scores and classes."""
        return (scores >= self.threshold.for_classes(predicted)) & self.rule.allows(predicted)

    def _reason(self, passes: bool, unknown_evidence: float, is_allowed: bool) -> Reason | None:
        if self.threshold.score is None:
            return "uncalibrated"
        if passes:
            return None if is_allowed else "label"
        return "unknown" if unknown_evidence + self._unknown_prior > 0 else "uncertain"
