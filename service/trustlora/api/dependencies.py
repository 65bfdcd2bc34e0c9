"""The dependencies and path parameters that routes take as arguments."""

from typing import Annotated

from fastapi import Depends, Header, Path, Request

from trustlora.api.callers import Caller
from trustlora.app import Service
from trustlora.tenants.manager import WriteContext
from trustlora.tenants.policy import NAME_PATTERN


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _caller(request: Request) -> Caller:
    return request.scope["caller"]


TheService = Annotated[Service, Depends(_service)]
TheCaller = Annotated[Caller, Depends(_caller)]


async def _writer(
    caller: TheCaller, if_match: Annotated[str | None, Header()] = None
) -> WriteContext:
    tags = None
    if if_match is not None:
        tags = [tag.strip().removeprefix("W/").strip('"') for tag in if_match.split(",")]
    return WriteContext(caller.key_id, tags, may_create=caller.role == "admin")


TheWriter = Annotated[WriteContext, Depends(_writer)]
TenantName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["default"])]
AdapterName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["semantic"])]
