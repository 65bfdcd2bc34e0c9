"""Answers for files on disk, by the same path that requests take."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trustlora.datasets.folders import read_file
from trustlora.errors import TrustLoraError
from trustlora.registry.runtime import Finding, Predictor
from trustlora.settings import Settings
from trustlora.tenants.plan import Plan
from trustlora.tenants.stored_policies import DEFAULT_TENANT


async def predict_files(
    predictor: Predictor,
    plan: Plan,
    files: Sequence[Path],
    settings: Settings,
    advance: Callable[[int], None],
) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    step = min(settings.max_batch_size, settings.queue_size)
    for start in range(0, len(files), step):
        images = [_read(path) for path in files[start : start + step]]
        outcomes = await predictor.predict(DEFAULT_TENANT, plan, images, top_k=1)
        results += [_fields(outcome, plan) for outcome in outcomes]
        advance(len(images))
    return results


def _read(path: Path) -> bytes | TrustLoraError:
    try:
        return read_file(path)
    except TrustLoraError as error:
        return error


def _fields(result: Finding | TrustLoraError, plan: Plan) -> dict[str, Any]:
    """Ids, audit marks and drift belong to a running service."""
    if isinstance(result, TrustLoraError):
        return {"error": {"code": result.code, "message": str(result)}}
    verdict = result.verdict
    return {
        "label": result.top[0].label,
        "decision": "reject" if verdict.reason else "accept",
        "reason": verdict.reason,
        "confidence": verdict.confidence,
        "score": verdict.score,
        "threshold": plan.threshold,
        "top": [asdict(candidate) for candidate in result.top],
    }
