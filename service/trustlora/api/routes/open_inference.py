"""The Open Inference Protocol, as tritonclient and KServe speak it. Each tenant is a model."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel

from trustlora import __version__
from trustlora.api.dependencies import TenantName, TheService
from trustlora.api.open_inference.infer import answer_inference
from trustlora.api.open_inference.replies import COLUMNS, InferReply, TensorMetadata
from trustlora.api.open_inference.requests import InferRequest
from trustlora.api.openapi import json_body
from trustlora.api.routes import status
from trustlora.app import Service
from trustlora.errors import NotFound, some


class InferenceFailure(BaseModel):
    """An error, in the protocol's form."""

    error: str


_FAILURE: dict[str, Any] = {"model": InferenceFailure, "description": "The cause."}
router = APIRouter(
    prefix="/v2", tags=["Open Inference Protocol"], responses={"4XX": _FAILURE, "5XX": _FAILURE}
)


class ServerMetadata(BaseModel):
    """The server's name, version and extensions of the protocol."""

    name: str = "trustlora"
    version: str = __version__
    extensions: list[str] = ["binary_tensor_data"]


class ModelMetadata(BaseModel):
    """A tenant's input and output tensors."""

    name: str
    versions: list[str]
    platform: str = "trustlora"
    inputs: list[TensorMetadata] = [TensorMetadata(name="image", datatype="BYTES", shape=[-1])]
    outputs: list[TensorMetadata] = [
        TensorMetadata(name=name, datatype=column.datatype, shape=[-1])
        for name, column in COLUMNS.items()
    ]


class Liveness(BaseModel):
    """The reply of a server that is alive."""

    live: Literal[True] = True


class Readiness(BaseModel):
    """The reply of a server that is ready."""

    ready: Literal[True] = True


class ModelReadiness(Readiness):
    """The reply for a tenant that is ready."""

    name: str


async def _tenant(name: TenantName, service: TheService) -> str:
    return service.tenants.get(name).name


def _versions(name: str, service: Service) -> list[str]:
    model = service.registry.catalog.models.get(service.tenants.get(name).plan.policy.model)
    return list(map(str, model.versions if model else ()))


async def _check_version(name: TenantName, version: str, service: TheService) -> None:
    if version not in (versions := _versions(name, service)):
        raise NotFound(
            f"The model of {name} has no such version. Use one of {some(versions[::-1])}, or "
            "leave the version out for the one that serves it."
        )


_Tenant = Annotated[str, Depends(_tenant)]


@router.get("")
async def server_metadata() -> ServerMetadata:
    return ServerMetadata()


@router.get("/health/live")
async def server_live(service: TheService) -> Liveness:
    await status.health(service)
    return Liveness()


@router.get("/health/ready")
async def server_ready(service: TheService) -> Readiness:
    await status.readiness(service)
    return Readiness()


async def model_metadata(name: _Tenant, service: TheService) -> ModelMetadata:
    return ModelMetadata(name=name, versions=_versions(name, service))


async def model_ready(name: _Tenant, request: Request, service: TheService) -> ModelReadiness:
    await status.readiness(service)
    if "version" not in request.path_params:
        service.tenants.get(name).check_loaded()
    return ModelReadiness(name=name)


async def infer(name: _Tenant, request: Request, service: TheService) -> Response:
    """As /v1/predict, under the tenant's policy. Among several images, a bad one is an `error`."""
    return await answer_inference(request, name, service.settings, service.pipeline.predict)


for _path, _checks in (
    ("/models/{name}", []),
    ("/models/{name}/versions/{version}", [Depends(_check_version)]),
):
    router.get(_path, dependencies=_checks)(model_metadata)
    router.get(f"{_path}/ready", dependencies=_checks)(model_ready)
    router.post(
        f"{_path}/infer",
        dependencies=_checks,
        response_model=InferReply,
        responses={200: {"content": {"application/octet-stream": {}}}},
        openapi_extra=json_body(InferRequest, required=True),
    )(infer)
