"""A prediction's query and reply."""

import asyncio
from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json

from trustlora.api.schemas import Failure
from trustlora.errors import TrustLoraError
from trustlora.serving.answers import Question
from trustlora.serving.service import Service
from trustlora.serving.tenants import DEFAULT_TENANT


class PredictQuery(BaseModel):
    # A misspelt `alpha` must not be answered as if it had been applied.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    alpha: float | None = Field(None, ge=0, le=1, description="For this request only.")
    top_k: int = Field(1, ge=1, description="How many labels to list in `top`.")
    trust: bool = Field(False, description="Add a TRUST score, at many times the cost.")


NO_QUERY = PredictQuery.model_validate({})


async def reply_to(
    service: Service,
    name: str | None,
    images: Sequence[bytes | TrustLoraError],
    query: PredictQuery,
) -> bytes:
    """A `Prediction` as JSON. Building that model would only check our own values again."""
    tenant = service.tenants.get(DEFAULT_TENANT if name is None else name)
    other_plan = None
    if query.alpha is not None:
        # Not Starlette's pool, which writes can fill while they wait for one another.
        other_plan = await asyncio.to_thread(service.tenants.plan_at, tenant, query.alpha)
    question = Question(images, query.top_k, query.trust, other_plan)
    results, drift = await service.answerer.answer(tenant, question)
    plan = other_plan or tenant.plan
    if len(results) == 1 and isinstance(results[0], TrustLoraError):
        raise results[0]
    return to_json(
        {
            "tenant": tenant.name,
            "revision": tenant.revision,
            "alpha": plan.policy.alpha,
            "mix": plan.mix.id,
            "calibration": plan.calibration,
            "drift": drift,
            "results": [Failure.of(r) if isinstance(r, TrustLoraError) else r for r in results],
        }
    )
