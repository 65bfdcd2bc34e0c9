"""The routes that predict, and that explain a prediction."""

import base64
import io
from typing import Any

from fastapi import APIRouter, Request, Response
from PIL import Image

from trustlora.api.bodies import EncodedImages, read_images
from trustlora.api.dependencies import TenantName, TheService
from trustlora.api.middleware.limits import while_wanted
from trustlora.api.predictions import PredictQuery, answer_prediction
from trustlora.api.schemas import Prediction
from trustlora.api.scopes import tenant_named
from trustlora.app import Service
from trustlora.errors import InvalidInput
from trustlora.inference.explain import Explanation, explain_image
from trustlora.settings import DEFAULT_TENANT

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
    # With no default, or the documentation's page would send it with a tenant's key too.
    headers = {
        "x-tenant": f"For the admin key, by default `{DEFAULT_TENANT}`. A tenant's needs none.",
        "x-reference": "Your own name for the request. It comes back with each label.",
    }
    query = [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    named = [
        {"name": name, "in": "header", "description": text, "schema": {"type": "string"}}
        for name, text in headers.items()
    ]
    return {"parameters": query + named}


# It reads its own parameters and writes its own reply, since FastAPI's validation of the two would
# take as long as all the rest of a request.
@router.post("/v1/predict", response_model=Prediction, openapi_extra=_body_forms() | _parameters())
async def predict(request: Request) -> Response:
    """Label each image, and accept or reject the label under the tenant's policy.

    One bad image alone gets a 4xx. Among several it gets an error in its place in `results`.
    """
    service: Service = request.app.state.service
    name = service.tenants.get(tenant_named(request.scope)).name
    return await answer_prediction(request, name, service.settings, service.pipeline.predict)


@router.post("/v1/tenants/{name}/explain", openapi_extra=_body_forms())
async def explain(name: TenantName, request: Request, service: TheService) -> Explanation:
    """One image as the model sees it, and its decision at several values of α.

    It is not counted in the tenant's rates, drift or rate limit, and it gets no id.
    """
    service.tenants.get(name)
    files = await read_images(request, service.settings)
    if len(files) > 1:
        raise InvalidInput(f"This route explains one image, and the request has {len(files)}.")
    service.admission.trial_limiter.check(name, 1, spend=True)
    async with while_wanted(request):
        return await explain_image(service.pipeline, service.tenants, name, files[0])
