"""The statistics that the dashboard shows."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from trustlora.api.dependencies import TenantName, TheCaller, TheService
from trustlora.api.stats_schemas import (
    Overview,
    TenantStats,
    TenantSummary,
)
from trustlora.monitoring.activity import SPANS, SpanName

router = APIRouter(prefix="/v1", tags=["Monitoring"])


class StatsQuery(BaseModel):
    """The options of one tenant's statistics."""

    model_config = ConfigDict(extra="forbid")

    span: SpanName = Field("1h", description="How far back the counts go.")


class OverviewQuery(StatsQuery):
    """The options of the overview."""

    name: str = Field("", max_length=64, description="Only tenants whose name contains this.")
    limit: int = Field(50, ge=1, le=200)


@router.get("/stats")
def overview(
    query: Annotated[OverviewQuery, Query()], caller: TheCaller, service: TheService
) -> Overview:
    """A summary of each tenant, those with an alarm first."""
    found, total, in_trouble = service.stats.overview(
        SPANS[query.span], query.name, query.limit, caller.tenant
    )
    tenants = list(map(TenantSummary.of, found))
    return Overview(
        span=query.span,
        total=total,
        in_trouble=in_trouble,
        replicas=service.replication.count,
        tenants=tenants,
    )


@router.get("/tenants/{name}/stats")
def tenant_stats(
    name: TenantName, query: Annotated[StatsQuery, Query()], service: TheService
) -> TenantStats:
    """What the dashboard shows."""
    return TenantStats.with_details(service.stats.details(name, SPANS[query.span]), query.span)
