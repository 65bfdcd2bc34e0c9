"""Tenants, their history, negation and tuning."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from trustlora.api.bodies import read_object
from trustlora.api.dependencies import AdapterName, TenantName, TheCaller, TheService, TheWriter
from trustlora.api.schemas import Change, History, TenantList, TenantReply, TuneReply, tenant_reply
from trustlora.api.stats_schemas import RecalibrationReply
from trustlora.tenants.policy import Policy

router = APIRouter(prefix="/v1/tenants", tags=["Tenants"])

_REPLY_ONLY = RecalibrationReply.model_fields.keys() - Policy.model_fields.keys()
_EXAMPLES = {
    "Turn the dial": {"alpha": 0.25},
    "At most 2% errors": {"max_risk": 0.02, "traffic": {"corrupted": 0.1, "unknown": 0.05}},
    "Accept 80%": {"coverage": 0.8},
    "Accept from 99% confidence": {"threshold": 0.99},
}
_POLICY_BODY = {
    "requestBody": {
        "content": {
            "application/json": {
                "schema": {"$ref": "#/components/schemas/Policy"},
                "examples": {title: {"value": body} for title, body in _EXAMPLES.items()},
            }
        }
    }
}


async def _policy_fields(request: Request) -> dict[str, Any]:
    """The body's fields, less those that only replies have, so that a GET can be PUT back."""
    return {
        key: value for key, value in (await read_object(request)).items() if key not in _REPLY_ONLY
    }


_Fields = Annotated[dict[str, Any], Depends(_policy_fields)]


@router.get("")
def list_tenants(caller: TheCaller, service: TheService) -> TenantList:
    tenants = [service.tenants.get(caller.tenant)] if caller.tenant else service.tenants.all()
    return TenantList(tenants=list(map(TenantReply.of, tenants)))


@router.get("/{name}")
def get_tenant(name: TenantName, service: TheService, response: Response) -> TenantReply:
    return tenant_reply(service.tenants.get(name), response)


@router.put("/{name}", openapi_extra=_POLICY_BODY, responses={201: {"model": TenantReply}})
def put_tenant(
    name: TenantName, fields: _Fields, writer: TheWriter, service: TheService, response: Response
) -> TenantReply:
    """Create a tenant, or replace its policy. Omitted fields go back to their defaults."""
    tenant, is_new = service.tenants.put(name, fields, writer)
    response.status_code = 201 if is_new else 200
    return tenant_reply(tenant, response)


@router.patch("/{name}", openapi_extra=_POLICY_BODY)
def patch_tenant(
    name: TenantName, fields: _Fields, writer: TheWriter, service: TheService, response: Response
) -> TenantReply:
    """Change some fields. Null resets one, and setting a rule clears the other two."""
    return tenant_reply(service.tenants.patch(name, fields, writer), response)


@router.post("/{name}/preview", openapi_extra=_POLICY_BODY)
def preview_tenant(name: TenantName, fields: _Fields, service: TheService) -> TenantReply:
    """What a PATCH with this body would reply, or why it would be refused. Nothing changes."""
    tenant = service.tenants.get(name)
    plan = service.tenants.plan_with(tenant, fields, checked=True)
    return TenantReply.of(replace(tenant, plan=plan))


@router.delete("/{name}", status_code=204)
def delete_tenant(name: TenantName, writer: TheWriter, service: TheService) -> None:
    service.tenants.delete(name, writer)


@router.get("/{name}/history")
def tenant_history(name: TenantName, service: TheService) -> History:
    revisions = service.tenants.history(name)
    return History(revisions=[Change.model_validate(r, from_attributes=True) for r in revisions])


@router.put("/{name}/negate/{adapter}")
def negate(
    name: TenantName,
    adapter: AdapterName,
    writer: TheWriter,
    service: TheService,
    response: Response,
) -> TenantReply:
    """Subtract an adapter instead of adding it, which takes its skill away."""
    return tenant_reply(service.tenants.set_negated(name, adapter, True, writer), response)


@router.delete("/{name}/negate/{adapter}")
def undo_negation(
    name: TenantName,
    adapter: AdapterName,
    writer: TheWriter,
    service: TheService,
    response: Response,
) -> TenantReply:
    return tenant_reply(service.tenants.set_negated(name, adapter, False, writer), response)


class TuneQuery(BaseModel):
    """The options of tuning."""

    model_config = ConfigDict(extra="forbid")

    apply: bool = Field(False, description="Also set the tenant's α.")


@router.post("/{name}/tune", responses={202: {"model": TuneReply}})
def tune(
    name: TenantName,
    query: Annotated[TuneQuery, Query()],
    writer: TheWriter,
    service: TheService,
    response: Response,
) -> TuneReply:
    """The α that accepts most under the tenant's rule and traffic.

    202 means that tables are being made first: ask again.
    """
    tuning = service.tuner.tune(name, writer, apply=query.apply)
    if tuning.pending:
        response.status_code, response.headers["Retry-After"] = 202, "5"
    return TuneReply(
        alpha=tuning.alpha,
        applied=query.apply and not tuning.pending,
        curve=tuning.curve,
        pending=tuning.pending,
        tenant=tenant_reply(tuning.tenant, response),
    )


@router.delete("/{name}/calibration")
def drop_calibration(
    name: TenantName, writer: TheWriter, service: TheService, response: Response
) -> TenantReply:
    """Use the model's tables again, instead of its own images or a `recalibrate`."""
    return tenant_reply(service.tenants.drop_calibration(name, writer), response)
