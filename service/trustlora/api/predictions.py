"""Answers `POST /v1/predict`, in the service or in a front end."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from trustlora.api.bodies import read_images
from trustlora.api.middleware.limits import while_wanted
from trustlora.api.scopes import caller_reference
from trustlora.errors import InvalidInput, TrustLoraError, describe
from trustlora.inference.answers import Prediction
from trustlora.settings import Settings

Predict = Callable[..., Awaitable[Prediction]]
"""`InferencePipeline.predict`, or a front end's counterpart of it."""


class PredictQuery(BaseModel):
    """The options of one prediction."""

    # A misspelt `alpha` must not be answered as if it had been applied.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    alpha: float | None = Field(None, ge=0, le=1, description="For this request only.")
    version: int | None = Field(None, ge=1, lt=2**31, description="For this request only.")
    top_k: int = Field(1, ge=1, description="How many labels to list in `top`.")
    trust: bool = Field(False, description="Add a TRUST score, at many times the cost.")


async def answer_prediction(
    request: Request, tenant: str, settings: Settings, predict: Predict
) -> Response:
    query, reference = _query(request), caller_reference(request.scope)
    files = await read_images(request, settings)
    async with while_wanted(request):
        prediction = await predict(tenant, files, reference=reference, **query)
    return Response(to_json(prediction, fallback=_failure), media_type="application/json")


def _query(request: Request) -> dict[str, Any]:
    if not request.scope["query_string"]:
        return {}
    try:
        return dict(PredictQuery.model_validate(dict(request.query_params)))
    except ValidationError as error:
        problems = [{**problem, "loc": ("query", *problem["loc"])} for problem in error.errors()]
        raise InvalidInput(describe(problems)) from None


def _failure(error: TrustLoraError) -> dict[str, Any]:
    return {"error": {"code": error.code, "message": str(error)}}
