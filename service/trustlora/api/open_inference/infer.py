"""Answers an inference request, in the service or in a front end."""

import asyncio
import time

from starlette.requests import Request
from starlette.responses import Response

from trustlora.api.bodies import read_body
from trustlora.api.middleware.limits import while_wanted
from trustlora.api.open_inference.replies import COLUMNS, OutputName, reply
from trustlora.api.open_inference.requests import InferRequest, Parameters, parse
from trustlora.api.predictions import Predict
from trustlora.api.scopes import caller_reference
from trustlora.errors import InvalidInput
from trustlora.settings import Settings


async def answer_inference(
    request: Request, name: str, settings: Settings, predict: Predict
) -> Response:
    scope, headers = request.scope, request.headers
    if headers.get("content-encoding", "identity") != "identity":
        raise InvalidInput("The body is compressed. Send it plain: images gain nothing by it.")
    body = await read_body(request, settings.max_request_bytes, "--max-request-bytes")
    json_length = headers.get("inference-header-content-length")
    asked, images = await asyncio.to_thread(parse, body, json_length, settings)
    parameters = asked.parameters or Parameters.model_validate({})
    if parameters.timeout:
        scope["deadline"] = min(scope["deadline"], time.monotonic() + parameters.timeout / 1e6)
    wanted = _wanted(asked, parameters)
    async with while_wanted(request):
        alpha, trust = parameters.alpha, "trust" in wanted
        version = int(request.path_params.get("version", 0)) or None
        prediction = await predict(
            name,
            images,
            alpha=alpha,
            version=version,
            trust=trust,
            reference=caller_reference(scope),
        )
    opening = {"model_name": name, "model_version": str(prediction.version)}
    return reply(opening | ({} if asked.id is None else {"id": asked.id}), prediction, wanted)


def _wanted(asked: InferRequest, parameters: Parameters) -> dict[OutputName, bool]:
    """Whether each wanted output goes in binary. TRUST is dear, so it comes only when asked for."""
    usual = parameters.binary_data_output
    if not asked.outputs:
        return {name: usual for name in COLUMNS if name != "trust" or parameters.trust}
    chosen = {o.name: o.parameters.binary_data if o.parameters else None for o in asked.outputs}
    return {name: usual if is_binary is None else is_binary for name, is_binary in chosen.items()}
