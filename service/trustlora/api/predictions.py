"""A prediction's query and reply."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json
from starlette.types import Scope

from trustlora.api.schemas import Failure
from trustlora.api.scopes import header
from trustlora.app import Service
from trustlora.errors import TrustLoraError
from trustlora.inference.pipeline import Answer, Question
from trustlora.tenants.stored_policies import DEFAULT_TENANT


class PredictQuery(BaseModel):
    # A misspelt `alpha` must not be answered as if it had been applied.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    alpha: float | None = Field(None, ge=0, le=1, description="For this request only.")
    top_k: int = Field(1, ge=1, description="How many labels to list in `top`.")
    trust: bool = Field(False, description="Add a TRUST score, at many times the cost.")


NO_QUERY = PredictQuery.model_validate({})


class Predicted(NamedTuple):
    facts: dict[str, Any]
    """What a `Prediction` says of all its results."""
    results: list[Answer | TrustLoraError]

    def as_json(self) -> bytes:
        """Building a `Prediction` would only check our own values again."""
        results = [Failure.of(r) if isinstance(r, TrustLoraError) else r for r in self.results]
        return to_json(self.facts | {"results": results})


def tenant_named(scope: Scope) -> str:
    """By the key, or else by X-Tenant."""
    if (caller := scope.get("caller")) and caller.tenant:
        return caller.tenant
    given = header(scope, b"x-tenant")
    return DEFAULT_TENANT if given is None else given.decode("latin-1")


def check_room(service: Service, scope: Scope, name: str) -> None:
    """Before the body is read, so that a flood is turned away at little cost."""
    scope["tenant"] = service.tenants.get(name).name
    service.answerer.check_room(name)


async def predict_for(
    service: Service, name: str, images: Sequence[bytes | TrustLoraError], query: PredictQuery
) -> Predicted:
    tenant, other_plan = service.tenants.get(name), None
    if query.alpha is not None:
        # Not Starlette's pool, which writes can fill while they wait for one another.
        other_plan = await asyncio.to_thread(service.tenants.plan_at, tenant, query.alpha)
    question = Question(images, query.top_k, query.trust, other_plan)
    results, drift = await service.answerer.answer(tenant, question)
    plan = other_plan or tenant.plan
    if len(results) == 1 and isinstance(results[0], TrustLoraError):
        raise results[0]
    facts = {
        "tenant": tenant.name,
        "revision": tenant.revision,
        "alpha": plan.policy.alpha,
        "mix": plan.mix.id,
        "calibration": plan.calibration,
        "drift": drift,
    }
    return Predicted(facts, results)
