"""The shapes of replies."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from fastapi import Response
from pydantic import BaseModel, Field

from trustlora.api.paging import Page
from trustlora.api.writes import ImpactReply
from trustlora.calibration.sets import Owner
from trustlora.decision.thresholds import Calibration
from trustlora.decision.tune import Point
from trustlora.engine.serving_paths import Int8Use
from trustlora.errors import TrustLoraError
from trustlora.inference.answers import Answer
from trustlora.store.adapters import Version
from trustlora.tenants.adapters import AdapterInfo
from trustlora.tenants.impact import Outlook
from trustlora.tenants.policy import Policy
from trustlora.tenants.standing import WarningName
from trustlora.tenants.tenant import CoverageBasis, Tenant

_CalibratedOn = Annotated[
    Literal[Owner, "feedback"], Field(description="Whose images or labels set the threshold.")
]
_Warning = Annotated[WarningName | None, Field(description="Why to doubt the tenant's answers.")]


class Problem(BaseModel):
    """An error's fixed code, and a message that names its cause."""

    code: str = Field(examples=["invalid_image"])
    message: str = Field(examples=["The image is empty (0 bytes)."])


class Failure(BaseModel):
    """An error, in the place of a reply or of one result."""

    error: Problem

    @classmethod
    def of(cls, error: TrustLoraError) -> "Failure":
        return cls(error=Problem(code=error.code, message=str(error)))


class Prediction(BaseModel):
    """The answers to one request, and the policy that gave them."""

    tenant: str
    revision: int
    model: str
    version: int = Field(description="The version of the model that answered.")
    alpha: float
    mix: str = Field(description="Identifies the exact weights that answered.")
    calibration: Calibration = Field(description="`estimated` at best while an alarm is up.")
    calibrated_on: _CalibratedOn
    warning: _Warning
    drift: bool = Field(description="True while the tenant's drift alarm is up.")
    results: list[Answer | Failure] = Field(description="One per image, in order.")


class TenantReply(Policy):
    """A tenant's policy, and what the service makes of it."""

    name: str
    revision: int
    serving_version: int | None = Field(description="Null while it cannot be loaded.")
    mix: str
    coefficients_in_use: dict[str, float]
    calibration: Calibration
    warning: _Warning
    expected_coverage: float
    coverage_basis: CoverageBasis = Field(description="Where `expected_coverage` is from.")
    calibrated_on: _CalibratedOn
    calibrating: bool = Field(description="True while its mix's exact table is being made.")
    int8: bool = Field(description="Whether this replica answers it in int8.")
    caveat: str | None = Field(
        description="Where `estimated` is due to this replica's precision or decoder, says how."
    )

    @classmethod
    def of(cls, tenant: Tenant, **more: Any) -> Self:
        plan, standing, (coverage, basis) = tenant.plan, tenant.standing, tenant.coverage
        return cls(
            **dict(plan.policy),
            name=tenant.name,
            revision=tenant.revision,
            serving_version=tenant.serving_version,
            mix=plan.mix.id,
            coefficients_in_use=plan.coefficients,
            calibration=standing.calibration,
            warning=standing.warning,
            expected_coverage=round(coverage, 4),
            coverage_basis=basis,
            calibrated_on=plan.calibrated_on,
            calibrating=plan.awaits_table,
            int8=plan.is_int8,
            caveat=plan.path_caveat,
            **more,
        )


class EditedTenant(ImpactReply, TenantReply):
    """A tenant after a write, or as a dry run would have left it, with the write's impact."""


def set_etag(tenant: Tenant, response: Response) -> None:
    if tenant.revision:  # The dry run of a creation has none.
        response.headers["ETag"] = f'"{tenant.revision}"'


class TenantList(Page):
    """Tenants, in the order of their names."""

    tenants: list[TenantReply]


class TuneReply(ImpactReply):
    """The best α for a tenant, and the curve behind it."""

    alpha: float | None = Field(description="The best α, or null while tables are pending.")
    applied: bool
    curve: list[Point] = Field(description="Measured on the images that do not certify.")
    pending: list[float] = Field(description="Values of α whose tables are being made.")
    tenant: TenantReply


class RecordedImpact(BaseModel):
    """A tenant's outlook before and after a change."""

    before: Outlook | None
    after: Outlook | None


class Change(BaseModel):
    """An entry of a tenant's history. One that left the policy as it was keeps its revision."""

    revision: int
    created_at: datetime
    key: str | None = Field(description="`admin`, a key's id, or null where none was needed.")
    action: str
    cause: str | None = Field(description="In words. Null in what an earlier release wrote.")
    impact: RecordedImpact | None
    policy: Policy


class History(Page):
    """A tenant's revisions, and the other changes that affected it."""

    revisions: list[Change] = Field(description="Oldest first, unless `newest_first`.")


class AdapterList(Page):
    """Adapters, in the order of their names."""

    adapters: list[AdapterInfo]


class ChangedAdapter(ImpactReply):
    """An adapter after a write, or as a dry run would have left it, with the write's impact."""

    name: str
    version: int
    digest: str
    layers: int
    rank: int
    used_by: list[str]
    tenants: int
    versions: list[Version]


class ModelReply(BaseModel):
    """One version of a model, how it runs here, and the limits in force."""

    name: str
    version: int
    labels: list[str]
    backbone: str
    digest: str = Field(description="Of the base: backbone, task delta, head and preprocessing.")
    view_size: int = Field(description="Every image is first reduced to this many pixels a side.")
    input_size: int
    scores: list[str] = Field(description="What a policy's `score` may be.")
    calibrated_mixes: list[dict[str, float]] = Field(description="The mixes that have a table.")
    device: str
    backend: str
    precision: str = Field(description="For the caller's tenant. Each has its own `int8`.")
    int8: Int8Use = Field(description="Which of its tenants are answered in int8.")
    decoder: str
    batch_size: int
    unmerged_from_mixes: int | None = Field(
        description="A full batch with so many mixes runs quicker unmerged, as measured at start."
    )
    limits: dict[str, int]


class Status(BaseModel):
    """The reply of a healthy service."""

    status: str = "ok"
