"""Improving a model and certifying a version, which are jobs."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool

from trustlora.api.bodies import read_model
from trustlora.api.dependencies import ModelName, TheCaller, TheService
from trustlora.api.openapi import json_body
from trustlora.app import Service
from trustlora.jobs.certify import Certificate
from trustlora.jobs.store import Job, Kind, State
from trustlora.settings import NAME_PATTERN
from trustlora.tenants.policy import VersionNumber

router = APIRouter(prefix="/v1", tags=["Models"])

_JobId = Annotated[str, Path(pattern=NAME_PATTERN)]
_Tenants = Annotated[list[Annotated[str, Field(pattern=NAME_PATTERN)]], Field(min_length=1)]


class Improvement(BaseModel):
    """How to improve a model."""

    model_config = ConfigDict(
        extra="forbid", strict=True, json_schema_extra={"examples": [{"quick": True}]}
    )

    tenants: _Tenants | None = Field(None, description="Whose pictures train. Default: everyone's.")
    quick: bool | None = Field(
        None, description="A new head alone. By default it trains fully, if the model allows."
    )


class Certification(BaseModel):
    """The version to test on kept pictures."""

    model_config = ConfigDict(
        extra="forbid", strict=True, json_schema_extra={"examples": [{"version": 2}]}
    )

    version: VersionNumber
    tenants: _Tenants | None = Field(None, description="Default: all that keep pictures.")


class Queued(BaseModel):
    """The id of a new job."""

    job: str


class JobReply(BaseModel):
    """A job, and how far it has come."""

    id: str
    kind: Kind
    model: str
    quick: bool | None
    created_at: datetime
    key: str | None
    state: State = Field(description="A cancelled job has `failed`.")
    progress: float = Field(description="From 0 to 1.")
    step: str | None
    version: int | None = Field(description="The one that it has made, or that it tests.")
    error: str | None
    notes: list[str]
    certificates: list[Certificate] = Field(description="For each tenant that keeps pictures.")


class JobList(BaseModel):
    """The latest jobs, newest first."""

    jobs: list[JobReply]


def _reply(job: Job) -> JobReply:
    return JobReply.model_validate(job, from_attributes=True)


async def _submit(job: Job, service: Service, response: Response) -> Queued:
    await run_in_threadpool(service.improve.submit, job)
    response.headers["Location"] = f"../../jobs/{job.id}"
    return Queued(job=job.id)


@router.post("/models/{name}/improve", status_code=202, openapi_extra=json_body(Improvement))
async def improve(
    name: ModelName, request: Request, caller: TheCaller, service: TheService, response: Response
) -> Queued:
    """Make a staged version from reviewed pictures, and certify it on each tenant's own."""
    asked = await read_model(request, Improvement)
    job = Job(kind="improve", model=name, key=caller.key_id, **dict(asked))
    return await _submit(job, service, response)


@router.post(
    "/models/{name}/certify", status_code=202, openapi_extra=json_body(Certification, required=True)
)
async def certify(
    name: ModelName, request: Request, caller: TheCaller, service: TheService, response: Response
) -> Queued:
    """Test any version on each tenant's kept pictures, as `improve` does with its own."""
    asked = await read_model(request, Certification)
    job = Job(kind="certify", model=name, key=caller.key_id, **dict(asked))
    return await _submit(job, service, response)


@router.get("/jobs")
def list_jobs(
    service: TheService,
    model: Annotated[str | None, Query(pattern=NAME_PATTERN)] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 20,
) -> JobList:
    return JobList(jobs=list(map(_reply, service.jobs.store.latest(model, limit))))


@router.get("/jobs/{id}")
def get_job(id: _JobId, service: TheService) -> JobReply:
    return _reply(service.jobs.store.get(id))


@router.delete("/jobs/{id}")
def cancel_job(id: _JobId, service: TheService) -> JobReply:
    """Cancel a job. One that has ended stays as it is, and so does a version that it has made."""
    return _reply(service.jobs.cancel(id))
