"""Tenants' keys and rate limits."""

from datetime import datetime

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool

from trustlora.api.bodies import read_model
from trustlora.api.callers import Caller
from trustlora.api.dependencies import TenantName, TheCaller, TheService
from trustlora.api.openapi import json_body
from trustlora.store.access import Scope
from trustlora.tenants.policy import PLAIN_TEXT

router = APIRouter(prefix="/v1", tags=["Keys and limits"])


class KeyRequest(BaseModel):
    """What a new key may do."""

    model_config = ConfigDict(extra="forbid")

    scope: Scope = Field(
        "tenant", description="`predict` changes nothing, and `review` only labels the queue."
    )
    name: str | None = Field(
        None, min_length=1, max_length=80, pattern=PLAIN_TEXT, description="Whose it is."
    )


class KeyInfo(BaseModel):
    """A key, without its secret."""

    id: str
    scope: Scope
    name: str | None
    created_at: datetime


class IssuedKey(KeyInfo):
    """A new key, with its secret."""

    key: str = Field(description="Shown this once.")


class KeyList(BaseModel):
    """A tenant's keys, oldest first."""

    keys: list[KeyInfo]


class RateLimit(BaseModel):
    """A tenant's rate limit."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    images_per_second: float | None = Field(
        None, ge=0.001, le=1e9, description="On each replica. Null goes back to --rate-limit."
    )


@router.get("/whoami")
async def who_am_i(caller: TheCaller) -> Caller:
    return caller


@router.post("/tenants/{name}/keys", status_code=201, openapi_extra=json_body(KeyRequest))
async def issue_key(
    name: TenantName, request: Request, service: TheService, response: Response
) -> IssuedKey:
    asked = await read_model(request, KeyRequest)
    key, secret = await run_in_threadpool(service.keys.issue, name, asked.scope, asked.name)
    response.headers["Cache-Control"] = "no-store"
    return IssuedKey(
        id=key.id, scope=key.scope, name=key.name, created_at=key.created_at, key=secret
    )


@router.get("/tenants/{name}/keys")
def list_keys(name: TenantName, service: TheService) -> KeyList:
    keys = service.keys.keys_of(name)
    return KeyList(keys=[KeyInfo.model_validate(key, from_attributes=True) for key in keys])


@router.delete("/tenants/{name}/keys/{id}", status_code=204)
def revoke_key(name: TenantName, id: str, service: TheService) -> None:
    service.keys.revoke(name, id)


@router.get("/tenants/{name}/limits")
async def get_limits(name: TenantName, service: TheService) -> RateLimit:
    """The limit in force: its own, or else --rate-limit."""
    in_force = service.admission.rate_limiter.of(service.tenants.get(name).name)
    return RateLimit(images_per_second=in_force)


@router.put("/tenants/{name}/limits", openapi_extra=json_body(RateLimit))
async def set_limits(name: TenantName, request: Request, service: TheService) -> RateLimit:
    asked = await read_model(request, RateLimit)
    await run_in_threadpool(service.keys.set_rate_limit, name, asked.images_per_second)
    return await get_limits(name, service)
