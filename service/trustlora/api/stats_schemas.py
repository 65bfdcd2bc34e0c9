"""The shapes of monitoring's replies."""

from datetime import datetime

from pydantic import BaseModel, Field

from trustlora.api.schemas import EditedTenant, Failure, TenantReply
from trustlora.feedback.audit import Audit
from trustlora.feedback.labels import Recorded
from trustlora.monitoring.activity import SPANS, SpanName
from trustlora.monitoring.drift_monitor import Drift, ScoreHistogram
from trustlora.stats.reader import Details, Health, LabelCount, Moment, PolicyChange, Rates, Summary


class _Condition(BaseModel):
    tenant: TenantReply
    health: Health = Field(description="The worst thing that is true of it.")
    totals: Rates = Field(description="Over the span.")
    drift: Drift = Field(description="Over the latest distinct images.")
    audit: Audit = Field(description="Over its latest audited labels.")


class TenantSummary(_Condition):
    """A tenant's row in the overview."""

    rejection_ratios: list[float | None] = Field(description="By period, oldest first.")

    @classmethod
    def of(cls, summary: Summary) -> "TenantSummary":
        return cls(**vars(summary) | {"tenant": TenantReply.of(summary.tenant)})


class Overview(BaseModel):
    """A summary of each tenant, the worst first."""

    span: SpanName
    total: int = Field(description="Tenants that match, of which `limit` are listed.")
    replicas: int = Field(
        description="Counts and alarms cover them all. The drift window is the answering one's."
    )
    tenants: list[TenantSummary]


class TenantStats(_Condition):
    """One tenant's traffic, drift and audit."""

    span: SpanName
    step_seconds: int
    series: list[Moment] = Field(description="Oldest first. The last period is still open.")
    reasons: dict[str, int]
    labels: list[LabelCount]
    changes: list[PolicyChange]
    scores: ScoreHistogram
    score_threshold: float | None
    problem: str | None = Field(description="Why everything is rejected as `uncalibrated`.")

    @classmethod
    def with_details(cls, details: Details, span: SpanName) -> "TenantStats":
        plan = details.summary.tenant.plan
        return cls(
            **dict(TenantSummary.of(details.summary)) | vars(details),
            span=span,
            step_seconds=SPANS[span].step,
            score_threshold=plan.threshold,
            problem=plan.why_nothing_is_accepted if plan.threshold is None else None,
        )


class FeedbackReply(BaseModel):
    """What became of each label, and the audits that they changed."""

    recorded: int
    refused: int
    results: list[Recorded | Failure] = Field(description="One per item, in order.")
    audits: dict[str, Audit] = Field(description="For each tenant that got a label.")


class RecalibrationReply(EditedTenant):
    """A tenant after its recalibration, and the labels behind it."""

    labels_used: int
    labels_passed_over: int = Field(description="Those from before its traffic shifted.")
    since: datetime = Field(description="When the oldest answer that was used was given.")
