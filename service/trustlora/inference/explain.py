"""Explanations: one image's decision at several values of α. They count as no traffic."""

import asyncio
import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from trustlora.decision.thresholds import Calibration
from trustlora.images.preprocess import Pixels
from trustlora.inference.answers import Verdict
from trustlora.inference.decoder import File
from trustlora.inference.pipeline import InferencePipeline
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.standing import WarningName

ALPHAS = (0.0, 0.25, 0.5, 0.75, 1.0)
_TOP = 3


@dataclass(frozen=True)
class Outcome(Verdict):
    """An image's label at one α, accepted or rejected."""

    alpha: float
    calibration: Calibration
    warning: WarningName | None


@dataclass(frozen=True)
class Explanation:
    """An image as the model sees it, and its outcome under the tenant's policy and at each α."""

    image: str
    """What the network was given, as a PNG in a data: URL."""
    result: Outcome
    by_alpha: list[Outcome]


async def explain_image(
    pipeline: InferencePipeline, tenants: TenantManager, name: str, file: File
) -> Explanation:
    tenant, by_mix = tenants.get(name), dict[str, Outcome]()
    tenant.check_loaded()
    others = await asyncio.to_thread(
        lambda: [tenants.with_changes(tenant, {"alpha": alpha}, checked=False) for alpha in ALPHAS]
    )
    for each in (tenant, *others):
        if (plan := each.plan).mix.id not in by_mix:
            found = await pipeline.classify(tenant.runtime, name, plan, [file], needs_pixels=True)
            if found.errors:
                raise found.errors[0]
            standing = each.standing
            (verdict,) = found.verdicts(_TOP, withheld_for=standing.withholds_for)
            by_mix[plan.mix.id] = Outcome(
                **vars(verdict),
                alpha=plan.policy.alpha,
                calibration=standing.calibration,
                warning=standing.warning,
            )
    image = await asyncio.to_thread(_data_url, np.asarray(found.inputs[0].image))
    by_alpha = sorted(by_mix.values(), key=lambda outcome: outcome.alpha)
    return Explanation(image, by_mix[tenant.plan.mix.id], by_alpha)


def _data_url(pixels: Pixels) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
