"""What routes take as arguments."""

from typing import Annotated

from fastapi import Depends, Header, Path, Request

from trustlora.serving.policy import NAME_PATTERN
from trustlora.serving.service import Service
from trustlora.serving.tenants import Writer


async def _service(request: Request) -> Service:
    return request.app.state.service


TheService = Annotated[Service, Depends(_service)]


async def _writer(service: TheService, if_match: Annotated[str | None, Header()] = None) -> Writer:
    key = "admin" if service.settings.admin_key else None
    if if_match is None:
        return Writer(key)
    return Writer(key, [tag.strip().removeprefix("W/").strip('"') for tag in if_match.split(",")])


TheWriter = Annotated[Writer, Depends(_writer)]
TenantName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["default"])]
AdapterName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["semantic"])]
