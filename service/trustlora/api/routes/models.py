"""Models and their versions: upload, comparison, promotion, rollback and deletion."""

import tempfile
from collections import Counter
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from trustlora.api.bodies import read_model, save_body
from trustlora.api.dependencies import ModelName, TheService
from trustlora.api.model_schemas import (
    ModelList,
    ModelSummary,
    ModelWithHistory,
    Promotion,
    SwitchReply,
    UploadReply,
)
from trustlora.api.openapi import json_body
from trustlora.api.writes import DRY_RUN_OF_A_DELETION, TheWrite, Write, only
from trustlora.app import Service
from trustlora.errors import InvalidInput
from trustlora.feedback.comparison import Comparison, compare_versions
from trustlora.registry.loader import needing_room
from trustlora.registry.versions import once_loaded
from trustlora.settings import DEFAULT_TENANT, NAME_PATTERN
from trustlora.tenants.models import Switched

router = APIRouter(prefix="/v1/models", tags=["Models"])

_ZIP = {"application/zip": {"schema": {"type": "string", "format": "binary"}}}
_UPLOAD_BODY = {"requestBody": {"required": True, "content": _ZIP}}


def _users(service: Service) -> Counter[tuple[str, int | None]]:
    return Counter((t.plan.policy.model, t.serving_version) for t in service.tenants.all())


def _switched(name: str, done: Switched, write: Write) -> SwitchReply:
    facts = write.facts(done.impact)
    return SwitchReply(name=name, live=done.live, previous=done.previous, hurt=done.hurt, **facts)


@router.get("")
def list_models(service: TheService) -> ModelList:
    models, users = service.registry.catalog.models, _users(service)
    return ModelList(models=[ModelSummary.of(models[n], service, users) for n in sorted(models)])


@router.get("/{name}")
def get_model(name: ModelName, service: TheService) -> ModelWithHistory:
    catalog = service.registry.catalog
    summary = ModelSummary.of(catalog.model(name), service, _users(service))
    return ModelWithHistory(**dict(summary), history=catalog.store.history(name))


@router.put(
    "/{name}",
    status_code=201,
    openapi_extra=_UPLOAD_BODY,
    responses={200: {"model": UploadReply, "description": "A dry run."}},
    dependencies=[only()],
)
async def upload_model(
    name: ModelName, request: Request, write: TheWrite, service: TheService, response: Response
) -> UploadReply:
    """Store a zip of a model folder as the next version. The first goes live, and others wait."""
    with needing_room(), tempfile.TemporaryFile() as file:
        await save_body(request, file, service.settings.max_model_bytes, "--max-model-bytes")
        done = await write.run(partial(service.models.upload, name, file))
    response.status_code = 200 if write.context.dry_run else 201
    return UploadReply(
        name=name,
        version=done.version.number,
        live=done.live,
        digest=done.version.base,
        labels=done.version.labels,
        same_as=done.same_as,
        **write.facts([]),
    )


@router.get("/{name}/compare")
async def compare(
    name: ModelName,
    service: TheService,
    version: Annotated[
        int | None, Query(ge=1, lt=2**31, description="By default, the tenant's shadow.")
    ] = None,
    tenant: Annotated[str, Query(pattern=NAME_PATTERN)] = DEFAULT_TENANT,
) -> Comparison:
    """A version beside the one that serves a tenant, on the pictures that both have seen."""
    service.registry.catalog.model(name)
    if not (number := version or service.tenants.get(tenant).plan.policy.shadow):
        raise InvalidInput(f"The tenant {tenant} has no shadow. Name a version, as ?version=2.")
    comparing = partial(
        compare_versions, service.tenants, service.shadow.store, name, number, tenant
    )
    return await once_loaded(partial(run_in_threadpool, comparing))


@router.post(
    "/{name}/promote", openapi_extra=json_body(Promotion, required=True), dependencies=[only()]
)
async def promote(
    name: ModelName, request: Request, write: TheWrite, service: TheService
) -> SwitchReply:
    """Make a version live, once it is warm and has its tenants' tables.

    It is 409, with the impact, if a tenant would lose its certificate or reject everything.
    """
    asked = await read_model(request, Promotion)
    done = await write.run(partial(service.models.promote, name, asked.version, force=asked.force))
    return _switched(name, done, write)


@router.post("/{name}/rollback", dependencies=[only()])
async def roll_back_model(name: ModelName, write: TheWrite, service: TheService) -> SwitchReply:
    """Go back to the version that was live before."""
    return _switched(name, await write.run(partial(service.models.roll_back, name)), write)


@router.delete("/{name}", status_code=204, responses=DRY_RUN_OF_A_DELETION, dependencies=[only()])
async def delete_model(name: ModelName, write: TheWrite, service: TheService) -> Response:
    """Delete every version of a model, and its adapters. One that a policy names gets 409."""
    return write.deletion_reply(await write.run(partial(service.models.delete, name)))


@router.delete(
    "/{name}/versions/{version}",
    status_code=204,
    responses=DRY_RUN_OF_A_DELETION,
    dependencies=[only()],
)
async def delete_version(
    name: ModelName,
    version: Annotated[int, Path(ge=1, lt=2**31, examples=[2])],
    write: TheWrite,
    service: TheService,
) -> Response:
    """Delete a version's files. One that is live, pinned or a shadow gets 409."""
    deleting = partial(service.models.delete_version, name, version)
    return write.deletion_reply(await write.run(deleting))
