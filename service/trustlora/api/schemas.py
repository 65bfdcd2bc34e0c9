"""The shapes of replies."""

from datetime import datetime
from typing import Literal

from fastapi import Response
from pydantic import BaseModel, Field

from trustlora.calibration.sets import Owner
from trustlora.decision.thresholds import Standing
from trustlora.decision.tune import Point
from trustlora.errors import TrustLoraError
from trustlora.inference.answers import Answer
from trustlora.tenants.adapters import AdapterInfo
from trustlora.tenants.manager import Tenant
from trustlora.tenants.policy import Policy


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
    alpha: float
    mix: str = Field(description="Identifies the exact weights that answered.")
    calibration: Standing
    drift: bool = Field(description="True while the tenant's drift alarm is up.")
    results: list[Answer | Failure] = Field(description="One per image, in order.")


class TenantReply(Policy):
    """A tenant's policy, and what the service makes of it."""

    name: str
    revision: int
    mix: str
    coefficients_in_use: dict[str, float]
    calibration: Standing
    expected_coverage: float
    calibrated_on: Literal[Owner, "feedback"] = Field(description="What set the threshold.")
    calibrating: bool = Field(description="True while its mix's exact table is being made.")

    @classmethod
    def of(cls, tenant: Tenant) -> "TenantReply":
        plan = tenant.plan
        return cls(
            **dict(plan.policy),
            name=tenant.name,
            revision=tenant.revision,
            mix=plan.mix.id,
            coefficients_in_use=plan.coefficients,
            calibration=plan.calibration,
            expected_coverage=round(plan.expected_coverage, 4),
            calibrated_on="feedback" if plan.decider.audited else plan.source.owner,
            calibrating=plan.awaits_table,
        )


def tenant_reply(tenant: Tenant, response: Response) -> TenantReply:
    response.headers["ETag"] = f'"{tenant.revision}"'
    return TenantReply.of(tenant)


class TenantList(BaseModel):
    """Tenants, in the order of their names."""

    tenants: list[TenantReply]


class TuneReply(BaseModel):
    """The best α for a tenant, and the curve behind it."""

    alpha: float | None = Field(description="The best α, or null while tables are pending.")
    applied: bool
    curve: list[Point] = Field(description="Measured on the images that do not certify.")
    pending: list[float] = Field(description="Values of α whose tables are being made.")
    tenant: TenantReply


class Change(BaseModel):
    """One revision of a tenant's policy."""

    revision: int
    created_at: datetime
    key: str | None = Field(description="`admin`, a key's id, or null where none was needed.")
    action: str
    policy: Policy


class History(BaseModel):
    """A tenant's revisions."""

    revisions: list[Change] = Field(description="Oldest first.")


class AdapterList(BaseModel):
    """Adapters, in the order of their names."""

    adapters: list[AdapterInfo]


class ModelReply(BaseModel):
    """The model being served, how it runs here, and the limits in force."""

    labels: list[str]
    backbone: str
    digest: str = Field(description="Of the base: backbone, task delta, head and preprocessing.")
    view_size: int = Field(description="Every image is first reduced to this many pixels a side.")
    input_size: int
    scores: list[str] = Field(description="What a policy's `score` may be.")
    calibrated_mixes: list[dict[str, float]] = Field(description="The mixes that have a table.")
    device: str
    backend: str
    precision: str
    decoder: str
    batch_size: int
    unmerged_from_mixes: int | None = Field(
        description="A full batch with so many mixes runs quicker unmerged, as measured at start."
    )
    limits: dict[str, int]


class Status(BaseModel):
    """The reply of a healthy service."""

    status: str = "ok"
