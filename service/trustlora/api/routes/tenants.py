"""Tenants, their history, negation and tuning."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from trustlora.api.bodies import read_object
from trustlora.api.dependencies import AdapterName, TenantName, TheCaller, TheService
from trustlora.api.paging import After, Limit, cut_page
from trustlora.api.schemas import (
    Change,
    EditedTenant,
    History,
    TenantList,
    TenantReply,
    TuneReply,
    set_etag,
)
from trustlora.api.stats_schemas import RecalibrationReply
from trustlora.api.writes import (
    DRY_RUN_OF_A_DELETION,
    TheWrite,
    Write,
    only,
    refuse_dry_run_in_body,
)
from trustlora.registry.versions import once_loaded
from trustlora.tenants.edits import Edited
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
    fields = await read_object(request)
    if request.method != "POST" and "dry_run" not in request.query_params:
        refuse_dry_run_in_body(bool(fields.get("dry_run")))
    return {key: value for key, value in fields.items() if key not in _REPLY_ONLY}


_Fields = Annotated[dict[str, Any], Depends(_policy_fields)]


def _edited(edited: Edited, write: Write, response: Response) -> EditedTenant:
    set_etag(edited.tenant, response)
    return EditedTenant.of(edited.tenant, **write.facts(edited.impact))


@router.get("")
def list_tenants(
    caller: TheCaller,
    service: TheService,
    limit: Limit = None,
    after: After = None,
    model: Annotated[str | None, Query(description="Only those that use this model.")] = None,
) -> TenantList:
    tenants = [service.tenants.get(caller.tenant)] if caller.tenant else service.tenants.all()
    later = [t for t in tenants if t.name > (after or "") and model in (None, t.plan.policy.model)]
    shown, page = cut_page(later, limit, lambda tenant: tenant.name)
    return TenantList(tenants=list(map(TenantReply.of, shown)), **page)


@router.get("/{name}")
def get_tenant(name: TenantName, service: TheService, response: Response) -> TenantReply:
    set_etag(tenant := service.tenants.get(name), response)
    return TenantReply.of(tenant)


@router.put("/{name}", openapi_extra=_POLICY_BODY, responses={201: {"model": EditedTenant}})
async def put_tenant(
    name: TenantName, fields: _Fields, write: TheWrite, service: TheService, response: Response
) -> EditedTenant:
    """Create a tenant, or replace its policy. Omitted fields go back to their defaults."""
    edited = await write.run(partial(service.editor.put, name, fields))
    if edited.impact[0].before is None and not write.context.dry_run:
        response.status_code = 201
    return _edited(edited, write, response)


@router.patch("/{name}", openapi_extra=_POLICY_BODY)
async def patch_tenant(
    name: TenantName, fields: _Fields, write: TheWrite, service: TheService, response: Response
) -> EditedTenant:
    """Change some fields. Null resets one, and setting a rule clears the other two."""
    return _edited(await write.run(partial(service.editor.patch, name, fields)), write, response)


@router.post("/{name}/preview", openapi_extra=_POLICY_BODY)
async def preview_tenant(
    name: TenantName, fields: _Fields, caller: TheCaller, service: TheService
) -> TenantReply:
    """The tenant as a PATCH with this body would leave it. Nothing changes."""
    tenant, is_admin = service.tenants.get(name), caller.role == "admin"
    changed = partial(service.tenants.with_changes, tenant, fields, checked=True, is_admin=is_admin)
    return TenantReply.of(await once_loaded(partial(run_in_threadpool, changed)))


@router.delete("/{name}", status_code=204, responses=DRY_RUN_OF_A_DELETION)
async def delete_tenant(name: TenantName, write: TheWrite, service: TheService) -> Response:
    return write.deletion_reply(await write.run(partial(service.editor.delete, name)))


@router.get("/{name}/history")
def tenant_history(
    name: TenantName,
    service: TheService,
    limit: Limit = None,
    after: Annotated[str | None, Query(pattern=r"^[0-9]{1,9}-[0-9]{1,18}$")] = None,
    newest_first: bool = False,
) -> History:
    """Its revisions, and the other changes that affected it. `after` is a page's `next`."""
    revision, _, number = (after or "").partition("-")
    start = (int(revision), int(number)) if after else None
    entries = service.tenants.store.history(
        service.tenants.get(name).name, limit and limit + 1, start, newest_first=newest_first
    )
    shown, page = cut_page(entries, limit, lambda entry: f"{entry.revision}-{entry.number}")
    return History(
        revisions=[Change.model_validate(e, from_attributes=True) for e in shown], **page
    )


@router.put("/{name}/negate/{adapter}")
async def negate(
    name: TenantName, adapter: AdapterName, write: TheWrite, service: TheService, response: Response
) -> EditedTenant:
    """Subtract an adapter instead of adding it, which takes its skill away."""
    edited = await write.run(partial(service.editor.set_negated, name, adapter, True))
    return _edited(edited, write, response)


@router.delete("/{name}/negate/{adapter}")
async def undo_negation(
    name: TenantName, adapter: AdapterName, write: TheWrite, service: TheService, response: Response
) -> EditedTenant:
    edited = await write.run(partial(service.editor.set_negated, name, adapter, False))
    return _edited(edited, write, response)


@router.post("/{name}/tune", responses={202: {"model": TuneReply}}, dependencies=[only("apply")])
async def tune(
    name: TenantName,
    write: TheWrite,
    service: TheService,
    response: Response,
    apply: Annotated[bool, Query(description="Also set the tenant's α.")] = False,
) -> TuneReply:
    """The α that accepts most under the tenant's rule and traffic.

    202 means that tables are being made first: ask again.
    """
    tuning, edited = await write.run(partial(service.tuner.tune, name, apply=apply))
    if tuning.pending:
        response.status_code, response.headers["Retry-After"] = 202, "5"
    set_etag(edited.tenant, response)
    return TuneReply(
        alpha=tuning.alpha,
        applied=apply and not (tuning.pending or write.context.dry_run),
        curve=tuning.curve,
        pending=tuning.pending,
        tenant=TenantReply.of(edited.tenant),
        **write.facts(edited.impact),
    )


@router.delete("/{name}/calibration")
async def drop_calibration(
    name: TenantName, write: TheWrite, service: TheService, response: Response
) -> EditedTenant:
    """Use the model's tables again, instead of its own images or a `recalibrate`."""
    return _edited(await write.run(partial(service.editor.drop_calibration, name)), write, response)


@router.delete("/{name}/alarm")
async def end_alarm(
    name: TenantName, write: TheWrite, service: TheService, response: Response
) -> EditedTenant:
    """Set aside the evidence so far: a drift alarm, and a broken audit. The history says who."""
    return _edited(await write.run(partial(service.editor.end_alarms, name)), write, response)
