"""The inference pipeline: a request's files to pixels, outputs, decisions and answers."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial

from trustlora.engine.inputs import Image
from trustlora.engine.results import Results, are_finite
from trustlora.errors import InvalidPolicy
from trustlora.feedback.prediction_ids import PredictionIdSigner
from trustlora.inference.answers import Prediction, Trust
from trustlora.inference.classified import Classified, classify, inputs_of
from trustlora.inference.decoder import DecoderPool, File
from trustlora.inference.futures import result_of
from trustlora.inference.observer import TrafficObserver
from trustlora.inference.snapshot import PlanSnapshot
from trustlora.registry.engines import ModelEngine
from trustlora.registry.runtime import ModelRuntime
from trustlora.registry.versions import once_loaded
from trustlora.tenants.admission import AdmissionController
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.plan import Plan
from trustlora.tenants.tenant import Tenant


def snapshot_of(runtime: ModelRuntime, plan: Plan) -> PlanSnapshot:
    """A plan as requests read it. It alone says how their files are decoded."""
    policy = plan.policy
    return PlanSnapshot(
        model=policy.model,
        version=runtime.version.number,
        labels=runtime.labels,
        label_set=runtime.version.label_set,
        preprocessing=runtime.preprocessing,
        decoder=runtime.decoder,
        least_subsampled_edge=runtime.least_subsampled_edge,
        decider=plan.decider,
        alpha=policy.alpha,
        mix=plan.mix.id,
        calibrated_on=plan.calibrated_on,
        scale=plan.scale,
        promise=plan.promise,
        reference=plan.reference,
        max_risk=policy.max_risk,
        keeps_images=policy.keep_images == "review",
        has_shadow=bool(policy.shadow),
    )


def submit(
    engine: ModelEngine, tenant: str, plan: Plan, images: Sequence[Image]
) -> Future[Results]:
    """Queues the job of one or more predictions, whichever process decoded them."""
    return engine.submit(tenant, plan.mix, images, int8=plan.is_int8)


class InferencePipeline:
    """Answers requests. `classify` runs the model, and `predict` adds all that serving owes."""

    def __init__(
        self,
        tenants: TenantManager,
        admission: AdmissionController,
        decoder: DecoderPool,
        observer: TrafficObserver,
        signer: PredictionIdSigner,
    ) -> None:
        self.observer = observer
        self._tenants = tenants
        self._admission = admission
        self._decoder = decoder
        self._signer = signer

    async def predict(
        self,
        name: str,
        files: Sequence[File],
        *,
        alpha: float | None = None,
        version: int | None = None,
        top_k: int = 1,
        trust: bool = False,
        reference: str | None = None,
    ) -> Prediction:
        """Admits a tenant's request, classifies it, tells monitoring, and signs each answer.

        A request's only image raises its error. `alpha` and `version` are for this request alone.
        """
        own = tenant = self._tenants.get(name)
        changes: dict[str, float] = {} if alpha is None else {"alpha": alpha}
        if version is not None and version != own.serving_version:
            self._tenants.registry.catalog.version(own.plan.policy.model, version)
            changes["version"] = version
        else:
            own.check_loaded()
        if changes:
            is_checked = alpha is not None and own.plan.threshold is not None
            changed = partial(self._tenants.with_changes, own, changes, checked=is_checked)
            tenant = await once_loaded(partial(asyncio.to_thread, changed))
        plan, trust = tenant.plan, trust or tenant.plan.policy.trust

        with self._admission.trust_queue.hold(name, len(files)) if trust else nullcontext():
            self._admission.check(name, len(files), spend=True)
            started = time.perf_counter()
            found = await self.classify(tenant.runtime, name, plan, files, needs_pixels=trust)
            if error := found.lone_error:
                raise error
            watched = self.observer.watch(tenant, own, found.observation())
            if watched.must_store_alarm:
                await self.observer.store_alarms()
            pictures = watched.pictures
            trusts = await self._trust(tenant, own, found, pictures) if trust and pictures else None

        # The odd TRUST request would drown the latency of the tenant's usual ones.
        is_usual = trust == plan.policy.trust
        prediction, wanted = found.signed(
            self._signer,
            self.observer.assess(watched, [started if is_usual else None]),
            files,
            tenant=name,
            revision=tenant.revision,
            top_k=top_k,
            reference=reference,
            trusts=trusts,
        )
        if wanted:
            self.observer.offer(tenant, own, wanted)
        return prediction

    async def classify(
        self,
        runtime: ModelRuntime,
        tenant: str,
        plan: Plan,
        files: Sequence[File],
        *,
        needs_pixels: bool = False,
    ) -> Classified:
        """Decodes the files, runs them as one job, and decides. It counts as no traffic."""
        # First, or requests that wait for a load would fill the queue that all models share.
        engine = runtime.use() or await result_of(runtime.load())
        snapshot, results = snapshot_of(runtime, plan), Results(0, (), {})
        with self._admission.queue.hold(tenant, len(files)):
            decoding = self._decoder.submit(snapshot, tenant, files, needs_pixels=needs_pixels)
            outcomes = await result_of(decoding)
            if images := inputs_of(outcomes):
                results = await result_of(submit(engine, tenant, plan, images))
        (found,) = classify(snapshot, [outcomes], results)
        if isinstance(found, Exception):
            raise found
        return found

    async def _trust(
        self, tenant: Tenant, own: Tenant, found: Classified, pictures: list[int]
    ) -> list[Trust]:
        plan, runtime = tenant.plan, tenant.runtime
        pixels = inputs_of(found.inputs)
        job = (await result_of(runtime.load())).submit(tenant.name, plan.mix, pixels, trust=True)
        scores, steps = (await result_of(job)).complete_arrays()
        if not are_finite([scores]):
            raise InvalidPolicy(f"TRUST overflows under the mix {plan.mix.id}. Lower its weights.")
        reference = await result_of(
            runtime.trust_references.find(
                plan.source, plan.mix, plan.decider.table, may_make=tenant is own
            )
        )
        if tenant is own:
            tenant.monitor.observe_trust(plan, pictures, scores.tolist(), reference)
        places: list[float | None] = [None] * len(scores)
        if reference:
            places = reference.percentiles(scores, plan.decider.rule.traffic).tolist()
        return list(map(Trust, scores.tolist(), places, steps.tolist()))
