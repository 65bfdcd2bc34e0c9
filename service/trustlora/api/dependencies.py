"""What routes take as arguments."""

from typing import Annotated

from fastapi import Depends, Path, Request

from trustlora.serving.policy import NAME_PATTERN
from trustlora.serving.service import Service


async def _service(request: Request) -> Service:
    return request.app.state.service


TheService = Annotated[Service, Depends(_service)]
TenantName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["default"])]
AdapterName = Annotated[str, Path(pattern=NAME_PATTERN, examples=["semantic"])]
