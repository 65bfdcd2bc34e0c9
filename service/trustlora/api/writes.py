"""`?dry_run=true` and `?wait=certified`, for the writes that can alter a promise."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Depends, Header, Query, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from trustlora.api.bodies import read_body
from trustlora.api.middleware.limits import while_wanted
from trustlora.app import Service
from trustlora.errors import DeadlineExceeded, InvalidInput
from trustlora.registry.versions import VersionPending
from trustlora.tenants.impact import TablesPending, TenantImpact, WriteContext

_LOOK_SECONDS = 0.05
_MOST_UNREAD_BYTES = 1 << 20
_Result = TypeVar("_Result")


class ImpactReply(BaseModel):
    """What a write does to each tenant that it affects."""

    impact: list[TenantImpact]
    dry_run: bool = Field(description="True if nothing was changed.")


DRY_RUN_OF_A_DELETION: dict[int | str, dict[str, Any]] = {
    200: {"model": ImpactReply, "description": "A dry run."}
}


class Write:
    """One write: who makes it, and how. Taking this as an argument makes a route honour both."""

    def __init__(self, request: Request, context: WriteContext) -> None:
        self.context = context
        self._request = request
        self._service: Service = request.app.state.service

    async def run(self, write: Callable[[WriteContext], _Result]) -> _Result:
        """Runs a write on the thread pool. It waits for loads and tables with no thread or lock."""
        while True:
            try:
                return await run_in_threadpool(write, self.context)
            except VersionPending as pending:
                async with while_wanted(self._request):
                    await asyncio.wrap_future(pending.loading)
                self._request.scope["authorize"]()
            except TablesPending as pending:
                await self._wait_for(pending)

    def facts(self, impact: list[TenantImpact]) -> dict[str, Any]:
        """The fields of an `ImpactReply`."""
        return {"impact": impact, "dry_run": self.context.dry_run}

    def deletion_reply(self, impact: list[TenantImpact]) -> Response:
        if not self.context.dry_run:
            return Response(status_code=204)
        content = ImpactReply(**self.facts(impact)).model_dump_json()
        return Response(content, media_type="application/json")

    async def _wait_for(self, pending: TablesPending) -> None:
        calibrator = self._service.calibrator
        calibrator.request(pending.subject, pending.plans)
        try:
            async with while_wanted(self._request):
                while calibrator.is_working_on(pending.subject):
                    await asyncio.sleep(_LOOK_SECONDS)
        except DeadlineExceeded:
            raise DeadlineExceeded(
                "The tables were not ready by the deadline, so nothing changed. They are still "
                "being made: send the request again, or raise --request-timeout."
            ) from None
        self._request.scope["authorize"]()  # The key may have been revoked meanwhile.


async def _write(
    request: Request,
    dry_run: Annotated[
        bool, Query(description="Reply with the impact, and change nothing.")
    ] = False,
    wait: Annotated[
        Literal["certified"] | None,
        Query(description="Make the change only once its tables certify. Otherwise it is 409."),
    ] = None,
    if_match: Annotated[str | None, Header()] = None,
) -> Write:
    caller, tags = request.scope["caller"], None
    if not (dry_run or request.scope["route"].openapi_extra):  # The route itself reads no body.
        refuse_dry_run_in_body(b"dry_run" in await read_body(request, _MOST_UNREAD_BYTES, None))
    if if_match is not None:
        tags = [tag.strip().removeprefix("W/").strip('"') for tag in if_match.split(",")]
    context = WriteContext(caller.key_id, tags, caller.role == "admin", dry_run, wait is not None)
    return Write(request, context)


TheWrite = Annotated[Write, Depends(_write)]


async def refuse_unheeded_dry_run(request: Request) -> None:
    """Refuses a write that would go ahead although its caller asked for a dry run, or to wait."""
    if request.method == "GET" or not request.scope["query_string"]:
        return
    if any(v == "certified" and n != "wait" for n, v in request.query_params.multi_items()):
        raise InvalidInput("Nothing changed. To wait for a certificate, send ?wait=certified.")
    route = request.scope["route"]
    is_heeded = any(dependency.call is _write for dependency in route.dependant.dependencies)
    given = [(n, v) for n, v in request.query_params.multi_items() if _is_like_dry_run(n)]
    for name, value in given:
        if name != "dry_run" or len(given) > 1:
            raise InvalidInput("Nothing changed. To ask for a dry run, send ?dry_run=true once.")
        if not is_heeded and value.lower() not in ("false", "0"):
            raise InvalidInput("Nothing changed, since this route has no dry run. Leave it out.")


def refuse_dry_run_in_body(is_there: bool) -> None:
    if is_there:
        raise InvalidInput("Nothing changed. dry_run goes in the URL, as ?dry_run=true.")


def _is_like_dry_run(name: str) -> bool:
    return "".join(filter(str.isalpha, name)).lower() in ("dry", "dryrun")


def only(*names: str) -> Any:
    """A dependency that refuses any query parameter but these and a write's own."""

    async def refuse_others(request: Request) -> None:
        if others := request.query_params.keys() - {*names, "dry_run", "wait"}:
            raise InvalidInput(f"query.{min(others)[:80]}: No such field.")

    return Depends(refuse_others)
