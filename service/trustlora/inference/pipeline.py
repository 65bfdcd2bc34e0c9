"""Answers a tenant's request: predicts, tells monitoring, and signs each answer."""

import random
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

from trustlora.calibration.trust_references import Trust, TrustScorer
from trustlora.decision.decider import Reason
from trustlora.errors import TrustLoraError
from trustlora.feedback.prediction_ids import PredictionIdSigner, PredictionRecord
from trustlora.feedback.response_rate import NO_SERIES, AuditCounter
from trustlora.inference.answers import Candidate
from trustlora.monitoring.activity import tally
from trustlora.registry.runtime import Finding, Predictor
from trustlora.tenants.manager import Tenant
from trustlora.tenants.monitors import TenantMonitors
from trustlora.tenants.plan import Plan
from trustlora.tenants.rate_limits import RateLimits


@dataclass(frozen=True)
class Answer:
    id: str
    label: str
    decision: Literal["accept", "reject"]
    reason: Reason | None
    confidence: float
    score: float
    threshold: float | None
    audit: bool
    top: list[Candidate]
    trust: Trust | None


@dataclass(frozen=True)
class Question:
    images: Sequence[bytes | TrustLoraError]
    top_k: int
    trust: bool
    other_plan: Plan | None
    """For this request only, so its scores say nothing of drift."""


def reason_under_drift(plan: Plan, reason: Reason | None, drift: bool) -> Reason | None:
    return reason or ("drift" if drift and plan.policy.on_drift == "reject" else None)


class InferencePipeline:
    def __init__(
        self,
        predictor: Predictor,
        trust: TrustScorer,
        monitors: TenantMonitors,
        signer: PredictionIdSigner,
        rate_limits: RateLimits,
    ) -> None:
        self.rate_limits = rate_limits
        self._predictor = predictor
        self._trust = trust
        self._monitors = monitors
        self._signer = signer

    def check_room(self, tenant: str, images: int = 1, *, spend: bool = False) -> None:
        """Also before a body is read, so that a refusal costs little.

        A request that the queue refuses does not count against the rate limit.
        """
        self._predictor.admission.check(tenant, images)
        self.rate_limits.check(tenant, images, spend=spend)

    async def answer(
        self, tenant: Tenant, question: Question
    ) -> tuple[list[Answer | TrustLoraError], bool]:
        """An answer or an error in each image's place, and whether the drift alarm is up."""
        wants_trust = question.trust or tenant.plan.policy.trust
        room = self._trust.admission.hold(tenant.name, len(question.images))
        with room if wants_trust else nullcontext():
            self.check_room(tenant.name, len(question.images), spend=True)
            return await self._answer(tenant, question, wants_trust)

    async def _answer(
        self, tenant: Tenant, question: Question, wants_trust: bool
    ) -> tuple[list[Answer | TrustLoraError], bool]:
        started, name, plan = time.perf_counter(), tenant.name, question.other_plan or tenant.plan
        # Taken first, so that a request under an overtaken policy still heeds that policy's alarm.
        watch = self._monitors.watch(name, tenant.plan)
        outcomes = await self._predictor.predict(
            name, plan, question.images, question.top_k, needs_pixels=wants_trust
        )
        findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
        images, is_own = [finding.fingerprint for finding in findings], not question.other_plan
        if watch and is_own:
            self._monitors.observe(name, watch, images, [f.verdict.score for f in findings])

        trusts: Sequence[Trust | None] = [None] * len(findings)
        if wants_trust and findings:
            scored, reference = await self._trust.score(name, plan, findings, may_calibrate=is_own)
            trusts = scored
            if watch and is_own:
                watch.observe_trust(images, [trust.score for trust in scored], reference)

        drift = bool(watch and watch.alarm)
        series = watch.series if watch and is_own else None
        answers = [
            self._sign(tenant, plan, finding, trust, drift, series)
            for finding, trust in zip(findings, trusts, strict=True)
        ]
        if answers:
            # The odd TRUST request would drown the latency of the tenant's usual ones.
            is_usual = wants_trust == plan.policy.trust
            seconds = time.perf_counter() - started if is_usual else None
            pairs = [(answer.label, answer.reason) for answer in answers]
            counts = tally(pairs, 1 - plan.expected_coverage, seconds, drift=drift)
            self._monitors.count(name, [answer.decision for answer in answers], counts)
        in_order = iter(answers)
        return [o if isinstance(o, TrustLoraError) else next(in_order) for o in outcomes], drift

    def _sign(
        self,
        tenant: Tenant,
        plan: Plan,
        finding: Finding,
        trust: Trust | None,
        drift: bool,
        series: AuditCounter | None,
    ) -> Answer:
        verdict = finding.verdict
        reason = reason_under_drift(plan, verdict.reason, drift)
        audit = random.random() < plan.policy.audit_rate
        place = series.count(accepted=reason is None) if audit and series else (NO_SERIES, 0, 0)
        record = PredictionRecord(
            tenant=tenant.name,
            issued_at=time.time(),
            revision=tenant.revision,
            scale=plan.scale,
            promise=plan.promise,
            predicted=verdict.label,
            score=verdict.score,
            confidence=verdict.confidence,
            accepted=reason is None,
            audit=audit,
            image=finding.fingerprint,
            series=place[0],
            accepted_so_far=place[1],
            rejected_so_far=place[2],
        )
        return Answer(
            id=self._signer.sign(record),
            label=finding.top[0].label,
            decision="reject" if reason else "accept",
            reason=reason,
            confidence=verdict.confidence,
            score=verdict.score,
            threshold=plan.threshold,
            audit=audit,
            top=finding.top,
            trust=trust,
        )
