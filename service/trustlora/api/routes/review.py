"""The review queue: kept pictures, their groups, their export and their erasure."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool

from trustlora.api.bodies import read_model
from trustlora.api.dependencies import TenantName, TheCaller, TheService
from trustlora.api.openapi import json_body
from trustlora.images.decode import file_type
from trustlora.registry.loader import needing_room
from trustlora.review.advice import QueueSummary
from trustlora.review.export import write_export
from trustlora.review.groups import Group, find_groups
from trustlora.review.previews import preview
from trustlora.review.queue import ReviewItem
from trustlora.review.roles import assign_roles
from trustlora.settings import NAME_PATTERN
from trustlora.stats.reader import VersionCount

router = APIRouter(prefix="/v1", tags=["Review"])

_PredictionId = Annotated[str, Path(description="The prediction's.")]
_Reviewer = Annotated[str, Field(pattern=NAME_PATTERN, examples=["desk-1"])]
# Users chose these bytes, so no browser may take them for a page, and no cache may keep them.
_PRIVATE = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox",
    "Cache-Control": "no-store",
}


class QueueQuery(BaseModel):
    """Which page of a queue."""

    model_config = ConfigDict(extra="forbid")

    status: Literal["open", "skipped", "labelled"] = "open"
    limit: int = Field(100, ge=1, le=1000)
    after: str | None = Field(
        None, pattern=r"^[0-9]{1,12}\.[0-9]{1,9}-[0-9a-f]{18}$", description="A page's `next`."
    )


class ReviewItems(BaseModel):
    """Kept pictures."""

    items: list[ReviewItem]


class ReviewPage(ReviewItems):
    """A page of kept pictures, oldest first."""

    next: str | None = Field(description="The `after` for the next page, or null on the last.")


class Claim(BaseModel):
    """Who asks for pictures, and for how many."""

    model_config = ConfigDict(extra="forbid", strict=True)

    reviewer: _Reviewer
    count: int = Field(1, ge=1, le=50)


class Chosen(BaseModel):
    """Some kept pictures."""

    model_config = ConfigDict(extra="forbid", strict=True)

    ids: list[str] = Field(max_length=2000, examples=[[]])


class Reopening(Chosen):
    """Pictures to put back in the queue."""

    reviewer: _Reviewer | None = Field(None, description="Who gets them first.")
    only_own: bool = Field(False, description="Leave those that anyone but `reviewer` labelled.")


class Changed(BaseModel):
    """How many pictures changed their status."""

    changed: int


class Groups(BaseModel):
    """Rejected pictures that look alike, the least familiar first."""

    groups: list[Group]


@dataclass(frozen=True)
class ReviewSummary(QueueSummary):
    """A tenant's queue, the next step, and what each version has automated."""

    model: str
    versions: list[VersionCount]


def _binary(media_type: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}}


@router.get("/tenants/{name}/review")
def list_queue(
    name: TenantName, query: Annotated[QueueQuery, Query()], service: TheService
) -> ReviewPage:
    items, cursor = service.review.page(service.tenants.get(name).name, **dict(query))
    return ReviewPage(items=items, next=cursor)


@router.get("/tenants/{name}/review/summary")
def sum_up_queue(name: TenantName, service: TheService) -> ReviewSummary:
    tenant = service.tenants.get(name)
    model = service.registry.catalog.model(tenant.plan.policy.model)
    staged = [number for number in model.versions if number > (tenant.serving_version or 0)]
    is_busy = any(job.model == model.name for job in service.jobs.store.unfinished())
    service.review.catch_up()
    summary = service.advisor.summary(tenant, staged, is_busy=is_busy)
    return ReviewSummary(**vars(summary), model=model.name, versions=service.stats.by_version(name))


@router.get("/tenants/{name}/review/groups")
def list_groups(name: TenantName, service: TheService) -> Groups:
    """The latest open, rejected pictures that are not audited, in groups that look alike."""
    service.review.catch_up()
    return Groups(groups=find_groups(service.database, service.tenants.get(name).name))


@router.post("/tenants/{name}/review/claim", openapi_extra=json_body(Claim, required=True))
async def claim(name: TenantName, request: Request, service: TheService) -> ReviewItems:
    """The oldest open pictures that no other reviewer holds. They are held for five minutes."""
    asked, name = await read_model(request, Claim), service.tenants.get(name).name
    return ReviewItems(items=await run_in_threadpool(service.review.claim, name, **dict(asked)))


@router.post("/tenants/{name}/review/skip", openapi_extra=json_body(Chosen, required=True))
async def skip(name: TenantName, request: Request, service: TheService) -> Changed:
    """Set open pictures aside. An audited one then counts as a wrong answer in certificates."""
    asked, name = await read_model(request, Chosen), service.tenants.get(name).name
    return Changed(changed=await run_in_threadpool(service.review.skip, name, asked.ids))


@router.post("/tenants/{name}/review/reopen", openapi_extra=json_body(Reopening, required=True))
async def reopen(name: TenantName, request: Request, service: TheService) -> Changed:
    """Put skipped or labelled pictures back in the queue."""
    asked, name = await read_model(request, Reopening), service.tenants.get(name).name
    return Changed(changed=await run_in_threadpool(service.review.reopen, name, **dict(asked)))


@router.delete("/tenants/{name}/review", status_code=204)
def erase_queue(name: TenantName, service: TheService) -> None:
    """Erase all of a tenant's kept pictures, labelled ones too."""
    service.review.erase_all(service.tenants.get(name).name)


@router.get("/review/{id}/image", response_class=Response, responses=_binary("image/*"))
def get_picture(
    id: _PredictionId,
    caller: TheCaller,
    service: TheService,
    size: Annotated[
        int | None,
        Query(ge=16, le=4096, description="For a JPEG of at most so many pixels a side."),
    ] = None,
) -> Response:
    """The file as it was sent."""
    content = service.review.content(id, caller.tenant)
    if size:
        steps = service.tenants.get(service.signer.open(id).tenant).runtime.preprocessing
        content = preview(content, size, steps.sample_range)
    return Response(content, media_type=file_type(content).media_type, headers=_PRIVATE)


@router.delete("/review/{id}", status_code=204)
def erase_picture(id: _PredictionId, caller: TheCaller, service: TheService) -> None:
    """Erase a kept picture, with the copies of it that its tenant keeps."""
    service.review.erase(id, caller.tenant)


@router.get("/tenants/{name}/export", response_class=Response, responses=_binary("application/zip"))
def export(name: TenantName, service: TheService) -> Response:
    """A zip of the tenant's labelled pictures. Unpacked, it is a folder that `fit` reads."""
    view_size = service.tenants.get(name).runtime.preprocessing.view_size
    service.review.catch_up()
    assign_roles(service.database, view_size)
    with needing_room("the export"), ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        write_export(service.review.store, service.signer, name, file)
        on_failure.pop_all()
    headers = {
        "Content-Disposition": f'attachment; filename="{name}.zip"',
        "Content-Length": str(file.tell()),
    }
    file.seek(0)
    chunks = iter(partial(file.read, 1 << 20), b"")
    return StreamingResponse(
        chunks, 200, headers | _PRIVATE, "application/zip", BackgroundTask(file.close)
    )
