"""One image's decision at several values of α. It counts as no traffic."""

import asyncio
import base64
import io
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from trustlora.decision.decider import Reason
from trustlora.decision.thresholds import Standing
from trustlora.errors import TrustLoraError
from trustlora.images.preprocess import Pixels
from trustlora.inference.answers import Candidate
from trustlora.inference.pipeline import reason_under_drift
from trustlora.registry.runtime import Finding, Predictor
from trustlora.tenants.manager import Tenant, TenantManager
from trustlora.tenants.monitors import TenantMonitors
from trustlora.tenants.plan import Plan

_ALPHAS = (0.0, 0.25, 0.5, 0.75, 1.0)
IMAGES_RUN = len(_ALPHAS)
_TOP = 3


@dataclass(frozen=True)
class Outcome:
    alpha: float
    calibration: Standing
    label: str
    decision: Literal["accept", "reject"]
    reason: Reason | None
    confidence: float
    score: float
    threshold: float | None
    top: list[Candidate]


@dataclass(frozen=True)
class Explanation:
    image: str
    """What the network was given, as a PNG in a data: URL."""
    result: Outcome
    by_alpha: list[Outcome]


class Explainer:
    def __init__(
        self, predictor: Predictor, tenants: TenantManager, monitors: TenantMonitors
    ) -> None:
        self._predictor = predictor
        self._tenants = tenants
        self._monitors = monitors

    async def explain(self, tenant: Tenant, image: bytes | TrustLoraError) -> Explanation:
        watch = self._monitors.watch(tenant.name, tenant.plan)
        drift = bool(watch and watch.alarm)
        own = await self._find(tenant, tenant.plan, image)
        result = _outcome(tenant.plan, own, drift)
        by_mix = {tenant.plan.mix.id: result}
        for alpha in _ALPHAS:
            change = {"alpha": alpha}
            plan = await asyncio.to_thread(self._tenants.plan_with, tenant, change, checked=False)
            if plan.mix.id not in by_mix:
                by_mix[plan.mix.id] = _outcome(plan, await self._find(tenant, plan, image), drift)
        by_alpha = sorted(by_mix.values(), key=lambda outcome: outcome.alpha)
        return Explanation(
            await asyncio.to_thread(_data_url, np.asarray(own.image)), result, by_alpha
        )

    async def _find(self, tenant: Tenant, plan: Plan, image: bytes | TrustLoraError) -> Finding:
        (finding,) = await self._predictor.predict(
            tenant.name, plan, [image], _TOP, needs_pixels=True
        )
        if isinstance(finding, TrustLoraError):
            raise finding
        return finding


def _outcome(plan: Plan, finding: Finding, drift: bool) -> Outcome:
    verdict = finding.verdict
    reason = reason_under_drift(plan, verdict.reason, drift)
    return Outcome(
        alpha=plan.policy.alpha,
        calibration=plan.calibration,
        label=finding.top[0].label,
        decision="reject" if reason else "accept",
        reason=reason,
        confidence=verdict.confidence,
        score=verdict.score,
        threshold=plan.threshold,
        top=finding.top,
    )


def _data_url(pixels: Pixels) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
