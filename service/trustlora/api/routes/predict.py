"""Predictions."""

import asyncio
import base64
import io
from typing import Any

from fastapi import APIRouter, Request, Response
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from trustlora.api.bodies import EncodedImages, read_images
from trustlora.api.dependencies import TenantName, TheService
from trustlora.api.schemas import Failure, Prediction
from trustlora.errors import InvalidInput, TrustLoraError, describe
from trustlora.serving.answers import Question
from trustlora.serving.explain import Explanation
from trustlora.serving.service import Service
from trustlora.serving.tenants import DEFAULT_TENANT

router = APIRouter(tags=["Predict"])


class PredictQuery(BaseModel):
    # A misspelt `alpha` must not be answered as if it had been applied.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    alpha: float | None = Field(None, ge=0, le=1, description="For this request only.")
    top_k: int = Field(1, ge=1, description="How many labels to list in `top`.")
    trust: bool = Field(False, description="Add a TRUST score, at many times the cost.")


_NO_QUERY = PredictQuery.model_validate({})


def _body_forms() -> dict[str, Any]:
    example = io.BytesIO()
    Image.linear_gradient("L").resize((8, 8)).save(example, "PNG")
    binary = {"type": "string", "format": "binary"}
    parts = {"type": "object", "properties": {"file": {"type": "array", "items": binary}}}
    content = {
        "application/octet-stream": {"schema": binary},
        "multipart/form-data": {"schema": parts},
        "application/json": {
            "schema": EncodedImages.model_json_schema(),
            "example": {"images": [base64.b64encode(example.getvalue()).decode()]},
        },
    }
    return {"requestBody": {"required": True, "content": content}}


def _parameters() -> dict[str, Any]:
    fields = PredictQuery.model_json_schema()["properties"]
    tenant = {
        "name": "x-tenant",
        "in": "header",
        "schema": {"type": "string", "default": DEFAULT_TENANT},
    }
    query = [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    return {"parameters": [*query, tenant]}


def _query(request: Request) -> PredictQuery:
    if not request.scope["query_string"]:
        return _NO_QUERY
    try:
        return PredictQuery.model_validate(dict(request.query_params))
    except ValidationError as error:
        problems = [{**problem, "loc": ("query", *problem["loc"])} for problem in error.errors()]
        raise InvalidInput(describe(problems)) from None


# It reads its own parameters and writes its own reply, since FastAPI's validation of the two would
# take as long as all the rest of a request.
@router.post("/v1/predict", response_model=Prediction, openapi_extra=_body_forms() | _parameters())
async def predict(request: Request) -> Response:
    """Label each image, and accept or reject the label under the tenant's policy.

    One bad image alone gets a 4xx. Among several it gets an error in its place in `results`.
    """
    service: Service = request.app.state.service
    query, images = _query(request), await read_images(request, service.settings)
    tenant = service.tenants.get(request.headers.get("x-tenant", DEFAULT_TENANT))
    other_plan = None
    if query.alpha is not None:
        # Not Starlette's pool, which writes can fill while they wait for one another.
        other_plan = await asyncio.to_thread(service.tenants.plan_at, tenant, query.alpha)
    question = Question(images, query.top_k, query.trust, other_plan)
    results, drift = await service.answerer.answer(tenant, question)
    plan = other_plan or tenant.plan
    if len(results) == 1 and isinstance(results[0], TrustLoraError):
        raise results[0]
    reply = {
        "tenant": tenant.name,
        "revision": tenant.revision,
        "alpha": plan.policy.alpha,
        "mix": plan.mix.id,
        "calibration": plan.calibration,
        "drift": drift,
        "results": [Failure.of(r) if isinstance(r, TrustLoraError) else r for r in results],
    }
    return Response(to_json(reply), media_type="application/json")


@router.post("/v1/tenants/{name}/explain", openapi_extra=_body_forms())
async def explain(name: TenantName, request: Request, service: TheService) -> Explanation:
    """One image as the model sees it, and its decision at several values of α.

    It is not counted in the tenant's rates or drift, and it gets no id.
    """
    images = await read_images(request, service.settings)
    if len(images) > 1:
        raise InvalidInput(f"This route explains one image, and the request has {len(images)}.")
    return await service.explainer.explain(service.tenants.get(name), images[0])
