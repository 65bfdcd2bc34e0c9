"""The shapes of monitoring's replies."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from trustlora.api.schemas import EditedTenant, Failure, TenantReply
from trustlora.feedback.audit import Audit
from trustlora.feedback.labels import Recorded
from trustlora.monitoring.activity import SPANS, SpanName
from trustlora.monitoring.drift_monitor import Drift, ScoreHistogram
from trustlora.stats.reader import Details, Health, LabelCount, Moment, PolicyChange, Rates, Summary
from trustlora.store.database import AnyRow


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
    in_trouble: int = Field(description="Tenants whose `health` is not `ok`, matching or not.")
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
    label_thresholds: dict[str, float] = Field(description="For the labels in `label_risks`.")
    broken_since: datetime | None = Field(description="While `broken`: about when errors rose.")
    problem: str | None = Field(description="Why everything is rejected as `uncalibrated`.")

    @classmethod
    def with_details(cls, details: Details, span: SpanName) -> "TenantStats":
        plan = details.summary.tenant.plan
        return cls(
            **dict(TenantSummary.of(details.summary)) | vars(details),
            span=span,
            step_seconds=SPANS[span].step,
            score_threshold=plan.threshold,
            label_thresholds=plan.label_thresholds,
            problem=plan.why_nothing_is_accepted if plan.threshold is None else None,
        )


class FeedbackReply(BaseModel):
    """What became of each label, and the audits that they changed."""

    recorded: int
    refused: int
    results: list[Recorded | Failure] = Field(description="One per item, in order.")
    audits: dict[str, Audit] = Field(description="For each tenant that got a label.")


class GivenLabel(BaseModel):
    """What a person decided for one answer. What an earlier release did not keep is null."""

    id: str | None = Field(description="The prediction's.")
    reference: str | None = Field(description="Its request's X-Reference.")
    position: int | None = Field(description="With a reference: the image's place in the request.")
    label: str | None = Field(description="Null for none of the classes.")
    new_class: str | None = Field(description="The label again, if the model lacked that class.")
    answer: str | None = Field(description="The model's.")
    decision: Literal["accept", "reject"]
    correct: bool
    audit: bool
    predicted_at: datetime
    labelled_at: datetime | None
    key: str | None
    cursor: str = Field(description="Keep the last one, and ask again later with it as `after`.")

    @classmethod
    def of(cls, row: AnyRow) -> "GivenLabel":
        return cls(
            id=row.token,
            reference=row.caller_reference,
            position=row.position,
            label=row.label,
            new_class=row.label if row.is_new_class else None,
            answer=row.answer,
            decision="accept" if row.accepted else "reject",
            correct=not row.wrong,
            audit=row.audit,
            predicted_at=row.issued_at,
            labelled_at=row.labelled_at,
            key=row.key,
            cursor=f"{row.arrival}-{row.nonce}",
        )


class LabelPage(BaseModel):
    """A page of a tenant's labels."""

    items: list[GivenLabel]
    next: str | None = Field(description="The `after` for the next page, or null on the last.")


class RecalibrationReply(EditedTenant):
    """A tenant after its recalibration, and the labels behind it."""

    labels_used: int
    labels_passed_over: int = Field(description="Those from before its traffic shifted.")
    since: datetime = Field(description="When the oldest answer that was used was given.")
