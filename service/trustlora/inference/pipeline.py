"""The inference pipeline: a request's files to pixels, outputs, decisions and answers."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from trustlora.decision.decider import NO_DECISIONS
from trustlora.engine.jobs import Results, are_finite
from trustlora.errors import InvalidPolicy, TrustLoraError, Unavailable
from trustlora.feedback.prediction_ids import PredictionIdSigner, PredictionRecord
from trustlora.feedback.state import FeedbackState
from trustlora.inference.answers import Answer, Classified, Prediction, Trust, Verdict
from trustlora.inference.decoder import Decoded, DecoderPool, File
from trustlora.inference.shadow import ShadowRunner
from trustlora.monitoring.activity import tally
from trustlora.registry.runtime import ModelRuntime
from trustlora.registry.versions import once_loaded
from trustlora.review.keeper import Offer, PictureKeeper
from trustlora.tenants.admission import AdmissionController
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.plan import Plan, is_borrowed
from trustlora.tenants.tenant import Tenant

_SECONDS_TO_STORE_AN_ALARM = 2

_Value = TypeVar("_Value")


class InferencePipeline:
    """Answers requests. `classify` runs the model, and `predict` adds all that serving owes."""

    def __init__(
        self,
        tenants: TenantManager,
        admission: AdmissionController,
        decoder: DecoderPool,
        feedback: FeedbackState,
        signer: PredictionIdSigner,
        shadow: ShadowRunner,
        keeper: PictureKeeper,
    ) -> None:
        self._tenants = tenants
        self._admission = admission
        self._decoder = decoder
        self._feedback = feedback
        self._signer = signer
        self._shadow = shadow
        self._keeper = keeper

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
            if len(files) == 1 and found.errors:
                raise found.errors[0]
            pictures, percentiles = await self._observe(tenant, own, found)
            trusts = await self._trust(tenant, own, found, pictures) if trust and pictures else None

        standing = tenant.standing
        verdicts = found.verdicts(top_k, withheld_for=standing.withholds_for)
        facts = zip(verdicts, found.decisions.labels.tolist(), pictures, strict=True)
        records = [self._record(tenant, own, *each) for each in facts]
        if reference is not None:
            places = (place for place in range(len(files)) if place not in found.errors)
            records = [
                replace(record, caller_reference=reference, position=place)
                for record, place in zip(records, places, strict=True)
            ]
        answers = [
            Answer(
                **vars(verdict),
                id=self._signer.sign(record),
                audit=record.audit,
                trust=trusts[row] if trusts else None,
            )
            for row, (verdict, record) in enumerate(zip(verdicts, records, strict=True))
        ]
        if tenant is own and plan.policy.shadow:
            self._shadow.offer(own, found.answered(files), records)
        if plan.policy.keep_images == "review":
            self._keeper.offer(_for_review(tenant, found, files, records, answers))
        if answers:
            # The odd TRUST request would drown the latency of the tenant's usual ones.
            seconds = time.perf_counter() - started if trust == plan.policy.trust else None
            pairs = [(answer.label, answer.reason) for answer in answers]
            expected = tenant.coverage[0] if is_borrowed(plan.reference) else plan.expected_coverage
            served_by = f"{plan.policy.model}/{tenant.runtime.version.number}"
            counts = tally(pairs, 1 - expected, seconds, served_by, drift=standing.drift)
            decisions = [answer.decision for answer in answers]
            self._tenants.monitors.record(tenant.monitor, decisions, percentiles, counts)
        return Prediction(
            tenant=name,
            revision=tenant.revision,
            model=plan.policy.model,
            version=tenant.runtime.version.number,
            alpha=plan.policy.alpha,
            mix=plan.mix.id,
            calibration=standing.calibration,
            calibrated_on=plan.calibrated_on,
            warning=standing.warning,
            drift=standing.drift,
            results=found.with_errors(answers),
        )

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
        engine = await _result(runtime.load())
        with self._admission.queue.hold(tenant, len(files)):
            decoding = self._decoder.submit(runtime, tenant, files, needs_pixels=needs_pixels)
            outcomes = dict(enumerate(await _result(decoding)))
            inputs = {place: own for place, own in outcomes.items() if isinstance(own, Decoded)}
            results = Results(0, (), {})
            if images := [decoded.image for decoded in inputs.values()]:
                results = await _result(engine.submit(tenant, plan.mix, images, int8=plan.is_int8))

        errors = {place: own for place, own in outcomes.items() if isinstance(own, TrustLoraError)}
        for row, place in enumerate(list(inputs) if results.errors else ()):
            if isinstance(error := results.errors.get(row), TrustLoraError):
                errors[place] = error
                del inputs[place]
            elif error:
                raise error
        if not inputs:
            nothing = np.zeros((0, 1)), np.zeros((0, 1)), np.zeros(0, np.uint8), NO_DECISIONS
            return Classified(plan, runtime.labels, [], *nothing, errors)
        if not are_finite(results.arrays):
            raise InvalidPolicy(
                f"The mix {plan.mix.id} overflows the network. Lower the policy's weights, "
                "or roll the adapter back."
            )
        *outputs, thumbnails = results.arrays
        outputs = [array.astype(np.float64) for array in outputs]
        decisions, decoded = plan.decider.decide(*outputs), list(inputs.values())
        logits, features, *_ = outputs
        return Classified(
            plan, runtime.labels, decoded, logits, features, thumbnails, decisions, errors
        )

    async def _observe(
        self, tenant: Tenant, own: Tenant, found: Classified
    ) -> tuple[list[int], list[float]]:
        """Monitors the images. Returns each one's picture, and the new ones' percentiles."""
        if not found.inputs:
            return [], []
        monitor, monitors, decided = tenant.monitor, self._tenants.monitors, found.decisions
        fingerprints = [decoded.fingerprint for decoded in found.inputs]
        view_size = tenant.runtime.preprocessing.view_size
        pictures = monitor.pictures.identify(fingerprints, found.thumbnails, view_size)
        percentiles = monitor.observe(tenant.plan, own.plan, pictures, decided.scores)
        if tenant is own:
            monitor.count_answers(own.plan, decided.reasons.count(None), len(pictures))
        if monitor.unsaved and monitors.save_later(monitor):
            # So that no caller hears of an alarm which a crash or another replica would then deny.
            # Where the database is slow or down, the background loop stores it later.
            with suppress(Unavailable, TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(monitors.save), _SECONDS_TO_STORE_AN_ALARM)
        return pictures, percentiles

    async def _trust(
        self, tenant: Tenant, own: Tenant, found: Classified, pictures: list[int]
    ) -> list[Trust]:
        plan, runtime = found.plan, tenant.runtime
        pixels = [decoded.image for decoded in found.inputs]
        job = (await _result(runtime.load())).submit(tenant.name, plan.mix, pixels, trust=True)
        scores, steps = (await _result(job)).complete_arrays()
        if not are_finite([scores]):
            raise InvalidPolicy(f"TRUST overflows under the mix {plan.mix.id}. Lower its weights.")
        reference = await _result(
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

    def _record(
        self, tenant: Tenant, own: Tenant, verdict: Verdict, label: int, picture: int
    ) -> PredictionRecord:
        plan, accepted = tenant.plan, verdict.reason is None
        audit, place = self._feedback.draw_audit(
            tenant, picture, accepted=accepted, is_own=tenant is own
        )
        return PredictionRecord(
            tenant=tenant.name,
            label_set=tenant.runtime.version.label_set,
            issued_at=time.time(),
            revision=tenant.revision,
            scale=plan.scale,
            promise=plan.promise,
            reference=plan.reference,
            max_risk=plan.policy.max_risk,
            predicted=label,
            score=verdict.score,
            confidence=verdict.confidence,
            accepted=accepted,
            withheld=verdict.reason in ("drift", "broken"),
            audit=audit,
            image=picture,
            **place._asdict(),
        )


def _for_review(
    tenant: Tenant,
    found: Classified,
    files: Sequence[File],
    records: list[PredictionRecord],
    answers: list[Answer],
) -> list[Offer]:
    """A request's rejected and audited answers. Their rows are copied, to let the batch go."""
    rows = zip(
        records, answers, found.answered(files), found.thumbnails, found.features, strict=True
    )
    return [
        Offer(tenant, record, answer.id, answer.reason, file, thumbnail.copy(), features.copy())
        for record, answer, file, thumbnail, features in rows
        if answer.reason or answer.audit
    ]


async def _result(future: Future[_Value]) -> _Value:
    """Waits for another thread's future, which is cancelled if this wait is."""
    return future.result() if future.done() else await asyncio.wrap_future(future)
