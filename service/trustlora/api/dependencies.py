"""The dependencies and path parameters that routes take as arguments."""

from typing import Annotated

from fastapi import Depends, Path, Request

from trustlora.api.callers import Caller
from trustlora.app import Service
from trustlora.tenants.policy import NAME_PATTERN


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _caller(request: Request) -> Caller:
    return request.scope["caller"]


TheService = Annotated[Service, Depends(_service)]
TheCaller = Annotated[Caller, Depends(_caller)]
TenantName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["default"])]
AdapterName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["semantic"])]
