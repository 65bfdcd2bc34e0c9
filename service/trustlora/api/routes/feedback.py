"""Labels for earlier answers, and recalibration on them."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import AwareDatetime
from starlette.concurrency import run_in_threadpool

from trustlora.api.bodies import read_object
from trustlora.api.dependencies import TenantName, TheCaller, TheService
from trustlora.api.schemas import Failure, set_etag
from trustlora.api.scopes import tenant_named
from trustlora.api.stats_schemas import (
    FeedbackReply,
    GivenLabel,
    LabelPage,
    RecalibrationReply,
)
from trustlora.api.writes import TheWrite, only
from trustlora.errors import InvalidInput, TooLarge, TrustLoraError
from trustlora.feedback.labels import Item
from trustlora.settings import NAME_PATTERN

router = APIRouter(prefix="/v1", tags=["Monitoring"])

_MOST_ITEMS = 5000
_ITEMS = {"items": {"type": "array", "maxItems": _MOST_ITEMS, "items": Item.model_json_schema()}}
_FEEDBACK = {"schema": {"type": "object", "required": ["items"], "properties": _ITEMS}}
_FEEDBACK_BODY = {"requestBody": {"required": True, "content": {"application/json": _FEEDBACK}}}


@router.post("/feedback", openapi_extra=_FEEDBACK_BODY)
async def give_feedback(
    request: Request,
    caller: TheCaller,
    service: TheService,
    x_tenant: Annotated[str | None, Header()] = None,
    reviewer: Annotated[
        str | None,
        Query(
            pattern=NAME_PATTERN,
            description="Who labels. A kept picture that someone else has labelled is refused.",
        ),
    ] = None,
) -> FeedbackReply:
    """Label predictions by their ids. The last label for an id wins.

    A bad item gets an error in its place in `results`, and the others count.
    """
    items = _items(await read_object(request, most_bytes=_MOST_ITEMS * 1024))
    only_for = caller.tenant or x_tenant
    outcomes, audits = await run_in_threadpool(
        service.labels.record, items, only_for, caller.key_id, reviewer
    )
    results = [Failure.of(o) if isinstance(o, TrustLoraError) else o for o in outcomes]
    refused = sum(isinstance(result, Failure) for result in results)
    return FeedbackReply(
        recorded=len(results) - refused,
        refused=refused,
        results=results,
        audits={} if caller.role == "review" else audits,
    )


@router.get("/feedback", dependencies=[only("limit", "after")])
def list_feedback(
    request: Request,
    service: TheService,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[
        str | None,
        Query(
            pattern=r"^[0-9]{1,18}-[0-9a-f]{18}$", description="A `next`, or a label's `cursor`."
        ),
    ] = None,
    x_tenant: Annotated[str | None, Header()] = None,
) -> LabelPage:
    """The tenant's labels in order of arrival. A corrected one comes again."""
    name = service.tenants.get(tenant_named(request.scope)).name
    arrival, _, nonce = (after or "0-").partition("-")
    rows = service.feedback.label_store.arrived(name, (int(arrival), nonce), limit + 1)
    items = list(map(GivenLabel.of, rows[:limit]))
    return LabelPage(items=items, next=items[-1].cursor if len(rows) > limit else None)


@router.post("/tenants/{name}/recalibrate", dependencies=[only("since")])
async def recalibrate(
    name: TenantName,
    write: TheWrite,
    service: TheService,
    response: Response,
    since: Annotated[
        AwareDatetime | None,
        Query(description="Use answers from this time on. Default: from the last shift."),
    ] = None,
) -> RecalibrationReply:
    """Set the threshold from the tenant's own audited labels. Each is used once."""
    done = await write.run(partial(service.recalibrator.recalibrate, name, since=since))
    set_etag(done.edited.tenant, response)
    return RecalibrationReply.of(
        done.edited.tenant,
        labels_used=done.labels_used,
        labels_passed_over=done.labels_passed_over,
        since=done.since,
        **write.facts(done.edited.impact),
    )


def _items(body: dict[str, Any]) -> list[Any]:
    if body.keys() != {"items"} or not isinstance(body["items"], list):
        raise InvalidInput('The body must be {"items": [{"id": "...", "label": "..."}, ...]}.')
    if len(body["items"]) > _MOST_ITEMS:
        raise TooLarge(
            f"The request has {len(body['items']):,} items, over the limit of {_MOST_ITEMS:,}. "
            "Split it."
        )
    return body["items"]
