"""What is being served, and how it is doing."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from trustlora.api.dependencies import TheRuntime, TheService
from trustlora.api.schemas import ModelReply, Status
from trustlora.api.scopes import tenant_named
from trustlora.engine.int8_choice import INT8_PATH
from trustlora.errors import Unavailable

router = APIRouter(tags=["Service"])


@router.get("/v1/model")
async def describe_model(request: Request, service: TheService, runtime: TheRuntime) -> ModelReply:
    """The version that serves the caller's tenant, or any other that the query names."""
    engine = await asyncio.wrap_future(runtime.load())
    executor = engine.executor
    model, choice = runtime.model, executor.choice
    name, path = tenant_named(request.scope), choice.path
    tenant = service.tenants.get(name) if name in service.tenants else None
    if runtime.paths.int8 == "always" or (
        tenant and tenant.runtime is runtime and tenant.plan.is_int8
    ):
        path = INT8_PATH
    return ModelReply(
        name=runtime.version.model,
        version=runtime.version.number,
        labels=model.manifest.labels,
        backbone=model.manifest.backbone.name,
        digest=model.digest,
        view_size=model.manifest.preprocessing.view_size,
        input_size=model.manifest.preprocessing.input_size,
        scores=list(model.scores),
        calibrated_mixes=[table.coefficients for table in model.tables.values()],
        device=executor.network.device.type,
        backend=path.backend,
        precision=path.precision,
        int8=runtime.paths.int8,
        decoder=runtime.decoder,
        batch_size=engine.backbone.int8.batch_size if path is INT8_PATH else choice.batch_size,
        unmerged_from_mixes=choice.costs.crossover(choice.batch_size),
        limits={
            k: v for k, v in service.settings if k.startswith("max_") or k.endswith("queue_size")
        },
    )


@router.get("/healthz")
async def health(service: TheService) -> Status:
    """200 while the worker runs. Nothing is answered until the model is loaded and warm."""
    if problem := service.scheduler.problem:
        raise Unavailable(problem)
    return Status()


@router.get("/readyz", operation_id="health_readyz_get")
async def readiness(service: TheService) -> Status:
    """As /healthz, but 503 from the moment that the service is told to stop."""
    if service.draining.is_set():
        raise Unavailable("The service is stopping. Use another replica.")
    return await health(service)


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(service: TheService) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
