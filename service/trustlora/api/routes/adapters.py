"""Adapters: upload, hot swap, rollback and deletion."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from trustlora.api.bodies import read_adapter_files
from trustlora.api.callers import Caller
from trustlora.api.dependencies import AdapterName, TheCaller, TheService
from trustlora.api.schemas import AdapterList
from trustlora.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE
from trustlora.tenants.adapters import AdapterInfo

router = APIRouter(prefix="/v1/adapters", tags=["Adapters"])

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


def _as_seen_by(caller: Caller, info: AdapterInfo) -> AdapterInfo:
    return replace(info, used_by=[user for user in info.used_by if caller.tenant in (None, user)])


@router.get("")
def list_adapters(caller: TheCaller, service: TheService) -> AdapterList:
    return AdapterList(adapters=[_as_seen_by(caller, info) for info in service.adapters.all()])


@router.get("/{name}")
def get_adapter(name: AdapterName, caller: TheCaller, service: TheService) -> AdapterInfo:
    return _as_seen_by(caller, service.adapters.get(name))


@router.put("/{name}", openapi_extra=_UPLOAD_BODY, responses={201: {"model": AdapterInfo}})
async def upload_adapter(
    name: AdapterName, request: Request, service: TheService, response: Response
) -> AdapterInfo:
    """Store PEFT's two files as a new version. Under an existing name that is a hot swap."""
    config, weights = await read_adapter_files(request, service.settings)
    info, is_new = await run_in_threadpool(service.adapters.upload, name, config, weights)
    response.status_code = 201 if is_new else 200
    return info


@router.post("/{name}/rollback")
def roll_back_adapter(name: AdapterName, service: TheService) -> AdapterInfo:
    """Go back to the version that the present one replaced."""
    return service.adapters.roll_back(name)


@router.delete("/{name}", status_code=204)
def delete_adapter(name: AdapterName, service: TheService) -> None:
    """Delete every version of an upload. One that a policy names gets 409."""
    service.adapters.delete(name)
