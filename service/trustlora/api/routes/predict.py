"""Predictions."""

import base64
import io
from typing import Any

from fastapi import APIRouter, Request, Response
from PIL import Image
from pydantic import ValidationError

from trustlora.api.bodies import EncodedImages, read_images
from trustlora.api.dependencies import TenantName, TheService
from trustlora.api.middleware.limits import while_wanted
from trustlora.api.predictions import NO_QUERY, PredictQuery, check_room, predict_for, tenant_named
from trustlora.api.schemas import Prediction
from trustlora.app import Service
from trustlora.errors import InvalidInput, describe
from trustlora.inference.explain import IMAGES_RUN, Explanation
from trustlora.tenants.stored_policies import DEFAULT_TENANT

router = APIRouter(tags=["Predict"])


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
        "description": "For the admin key. A tenant's key needs none.",
        "schema": {"type": "string", "default": DEFAULT_TENANT},
    }
    query = [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    return {"parameters": [*query, tenant]}


def _query(request: Request) -> PredictQuery:
    if not request.scope["query_string"]:
        return NO_QUERY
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
    query, name = _query(request), tenant_named(request.scope)
    images = await read_images(request, service.settings)
    async with while_wanted(request.scope["deadline"], request.receive):
        predicted = await predict_for(service, name, images, query)
    return Response(predicted.as_json(), media_type="application/json")


@router.post("/v1/tenants/{name}/explain", openapi_extra=_body_forms())
async def explain(name: TenantName, request: Request, service: TheService) -> Explanation:
    """One image as the model sees it, and its decision at several values of α.

    It is not counted in the tenant's rates or drift, and it gets no id.
    """
    check_room(service, request.scope, name)
    images = await read_images(request, service.settings)
    if len(images) > 1:
        raise InvalidInput(f"This route explains one image, and the request has {len(images)}.")
    service.answerer.rate_limits.check(name, IMAGES_RUN, spend=True)
    async with while_wanted(request.scope["deadline"], request.receive):
        return await service.explainer.explain(service.tenants.get(name), images[0])
