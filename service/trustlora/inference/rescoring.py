"""Answers images again, by any version, behind the tenants' own requests."""

from collections.abc import Sequence

import numpy as np

from trustlora.engine.jobs import are_finite
from trustlora.inference.decoder import Decoded, DecoderPool
from trustlora.registry.engines import SERVICE
from trustlora.registry.versions import VersionPending
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.tenant import Tenant


def on_version(tenants: TenantManager, tenant: Tenant, version: int | None) -> Tenant:
    """A tenant as it would be on another version of its model. It waits for that to load."""
    while True:
        try:
            return tenants.with_changes(tenant, {"version": version}, checked=False)
        except VersionPending as pending:
            pending.loading.result()


def rescore(
    decoder: DecoderPool, tenant: Tenant, files: Sequence[bytes]
) -> dict[int, tuple[int, float]]:
    """Each file's class number and score, by its place. One that has no answer is left out."""
    outcomes = decoder.submit(tenant.runtime, SERVICE, files, needs_pixels=True).result()
    images = {place: own.image for place, own in enumerate(outcomes) if isinstance(own, Decoded)}
    if not images:
        return {}
    engine, plan = tenant.runtime.load().result(), tenant.plan
    job = engine.submit(None, plan.mix, list(images.values()), int8=plan.is_int8)
    *outputs, _ = job.result().complete_arrays()
    if not are_finite(outputs):
        return {}
    decided = tenant.plan.decider.decide(*(own.astype(np.float64) for own in outputs))
    answers = zip(decided.labels.tolist(), decided.scores.tolist(), strict=True)
    return dict(zip(images, answers, strict=True))
