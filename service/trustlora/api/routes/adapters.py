"""Adapters: upload, hot swap, rollback and deletion."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from starlette.concurrency import run_in_threadpool

from trustlora.api.bodies import read_adapter_files
from trustlora.api.callers import Caller
from trustlora.api.dependencies import AdapterName, TheCaller, TheRuntime, TheService
from trustlora.api.paging import After, Limit, cut_page
from trustlora.api.schemas import AdapterList, ChangedAdapter
from trustlora.api.writes import DRY_RUN_OF_A_DELETION, TheWrite
from trustlora.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE
from trustlora.tenants.adapters import AdapterInfo, AdapterManager

router = APIRouter(prefix="/v1/adapters", tags=["Adapters"])

_MOST_USERS_IN_A_PAGE = 100
_PARTS = {
    "type": "object",
    "required": ["config", "weights"],
    "properties": {
        "config": {"type": "string", "format": "binary", "description": CONFIG_FILE},
        "weights": {"type": "string", "format": "binary", "description": WEIGHTS_FILE},
    },
}
_UPLOAD_BODY = {
    "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _PARTS}}}
}


async def _adapters(service: TheService, runtime: TheRuntime) -> AdapterManager:
    return AdapterManager(service.tenants, runtime)


_Adapters = Annotated[AdapterManager, Depends(_adapters)]


def _as_seen_by(caller: Caller, info: AdapterInfo, most: int | None = None) -> AdapterInfo:
    users = [user for user in info.used_by if caller.tenant in (None, user)]
    return replace(info, used_by=users[:most], tenants=len(users))


@router.get("")
def list_adapters(
    caller: TheCaller,
    service: TheService,
    adapters: _Adapters,
    limit: Limit = None,
    after: After = None,
) -> AdapterList:
    with service.tenants.state_lock:
        later = [name for name in adapters.names() if name > (after or "")]
        names, page = cut_page(later, limit, str)
        infos = list(map(adapters.get, names))
    most = limit and _MOST_USERS_IN_A_PAGE
    return AdapterList(adapters=[_as_seen_by(caller, info, most) for info in infos], **page)


@router.get("/{name}")
def get_adapter(name: AdapterName, caller: TheCaller, adapters: _Adapters) -> AdapterInfo:
    return _as_seen_by(caller, adapters.get(name))


@router.put("/{name}", openapi_extra=_UPLOAD_BODY, responses={201: {"model": ChangedAdapter}})
async def upload_adapter(
    name: AdapterName,
    request: Request,
    write: TheWrite,
    service: TheService,
    adapters: _Adapters,
    response: Response,
) -> ChangedAdapter:
    """Store PEFT's two files as a new version. Under an existing name that is a hot swap."""
    files = await read_adapter_files(request, service.settings)
    adapter = await run_in_threadpool(adapters.check_upload, name, *files)
    (info, impact), is_new = await write.run(partial(adapters.upload, name, adapter))
    response.status_code = 201 if is_new and not write.context.dry_run else 200
    return ChangedAdapter(**vars(info), **write.facts(impact))


@router.post("/{name}/rollback")
async def roll_back_adapter(
    name: AdapterName, write: TheWrite, adapters: _Adapters
) -> ChangedAdapter:
    """Go back to the version that the present one replaced."""
    info, impact = await write.run(partial(adapters.roll_back, name))
    return ChangedAdapter(**vars(info), **write.facts(impact))


@router.delete("/{name}", status_code=204, responses=DRY_RUN_OF_A_DELETION)
async def delete_adapter(name: AdapterName, write: TheWrite, adapters: _Adapters) -> Response:
    """Delete every version of an upload. One that a policy names gets 409."""
    return write.deletion_reply(await write.run(partial(adapters.delete, name)))
