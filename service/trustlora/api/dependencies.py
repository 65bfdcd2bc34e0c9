"""The dependencies and path parameters that routes take as arguments."""

from functools import partial
from typing import Annotated

from fastapi import Depends, Path, Query, Request
from starlette.concurrency import run_in_threadpool

from trustlora.api.callers import Caller
from trustlora.api.scopes import header, tenant_named
from trustlora.app import Service
from trustlora.errors import Forbidden
from trustlora.registry.runtime import ModelRuntime
from trustlora.registry.versions import once_loaded
from trustlora.settings import DEFAULT_MODEL, NAME_PATTERN


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _caller(request: Request) -> Caller:
    return request.scope["caller"]


async def _runtime(
    request: Request,
    model: Annotated[
        str | None,
        Query(pattern=NAME_PATTERN, description="By default the tenant's, or `default`."),
    ] = None,
    version: Annotated[
        int | None, Query(ge=1, lt=2**31, description="By default, the one that serves it.")
    ] = None,
) -> ModelRuntime:
    """The version that a request is about. A tenant's key reaches only its own model's."""
    service, caller = await _service(request), await _caller(request)
    is_named = caller.tenant or header(request.scope, b"x-tenant")
    name = tenant_named(request.scope) if is_named else ""
    tenant = service.tenants.get(name) if name in service.tenants else None
    own_model = tenant.plan.policy.model if tenant else DEFAULT_MODEL
    if model not in (None, own_model) and caller.tenant:
        raise Forbidden(f"This key's tenant uses the model {own_model}.")
    if tenant and model is None and version is None:
        tenant.check_loaded()
        return tenant.runtime
    record = service.registry.catalog.version(model or own_model, version)
    if runtime := service.registry.opened(record):
        return runtime
    require = partial(service.registry.require, record.model, record.number)
    return await once_loaded(partial(run_in_threadpool, require))


TheService = Annotated[Service, Depends(_service)]
TheRuntime = Annotated[ModelRuntime, Depends(_runtime)]
TheCaller = Annotated[Caller, Depends(_caller)]
TenantName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["default"])]
ModelName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["default"])]
AdapterName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["semantic"])]
