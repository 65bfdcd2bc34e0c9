"""The inference pipeline: a request's files to pixels, outputs, decisions and answers."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from typing import TypeVar

import numpy as np

from trustlora.decision.decider import NO_DECISIONS
from trustlora.engine.jobs import Results, are_finite
from trustlora.errors import InvalidPolicy, TrustLoraError
from trustlora.feedback.prediction_ids import PredictionIdSigner, PredictionRecord
from trustlora.feedback.state import FeedbackState
from trustlora.inference.answers import Answer, Classified, Prediction, Trust
from trustlora.inference.decoder import Decoded, DecoderPool, File
from trustlora.monitoring.activity import tally
from trustlora.monitoring.drift_monitor import DriftMonitor
from trustlora.registry.runtime import ModelRuntime
from trustlora.tenants.admission import AdmissionController
from trustlora.tenants.manager import Tenant, TenantManager
from trustlora.tenants.plan import Plan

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
    ) -> None:
        self._tenants = tenants
        self._admission = admission
        self._decoder = decoder
        self._feedback = feedback
        self._signer = signer

    async def predict(
        self,
        name: str,
        files: Sequence[File],
        *,
        alpha: float | None = None,
        top_k: int = 1,
        trust: bool = False,
    ) -> Prediction:
        """Admits a tenant's request, classifies it, tells monitoring, and signs each answer.

        A request's only image raises its error. `alpha` is for this request alone.
        """
        tenant, monitors = self._tenants.get(name), self._tenants.monitors
        plan, trust = tenant.plan, trust or tenant.plan.policy.trust
        # Taken first, so that a request under an overtaken policy still heeds that policy's alarm.
        monitor = observer = monitors.drift_monitor(name, plan)
        if alpha is not None:
            # Scores under another α say nothing of drift, so nothing observes them.
            plan, observer = await asyncio.to_thread(self._tenants.plan_at, tenant, alpha), None

        with self._admission.trust_queue.hold(name, len(files)) if trust else nullcontext():
            self._admission.check(name, len(files), spend=True)
            started = time.perf_counter()
            found = await self.classify(tenant.runtime, name, plan, files, needs_pixels=trust)
            if len(files) == 1 and found.errors:
                raise found.errors[0]
            if observer:
                images = [decoded.fingerprint for decoded in found.inputs]
                monitors.observe(name, observer, images, found.decisions.scores)
            trusts = await self._trust(tenant, found, observer) if trust and found.inputs else None

        drift = bool(monitor and monitor.alarm)
        answers = self._answers(tenant, found, top_k, trusts, observer, drift)
        if answers:
            # The odd TRUST request would drown the latency of the tenant's usual ones.
            seconds = time.perf_counter() - started if trust == plan.policy.trust else None
            pairs = [(answer.label, answer.reason) for answer in answers]
            counts = tally(pairs, 1 - plan.expected_coverage, seconds, drift=drift)
            monitors.count(name, [answer.decision for answer in answers], counts)
        facts = name, tenant.revision, plan.policy.alpha, plan.mix.id, plan.calibration, drift
        return Prediction(*facts, found.with_errors(answers))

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
        with self._admission.queue.hold(tenant, len(files)):
            decoding = self._decoder.submit(runtime, tenant, files, needs_pixels=needs_pixels)
            outcomes = dict(enumerate(await _result(decoding)))
            inputs = {place: own for place, own in outcomes.items() if isinstance(own, Decoded)}
            results = Results(0, (), {})
            if images := [decoded.image for decoded in inputs.values()]:
                results = await _result(runtime.submit(tenant, plan.mix, images))

        errors = {place: own for place, own in outcomes.items() if isinstance(own, TrustLoraError)}
        for row, place in enumerate(list(inputs) if results.errors else ()):
            if isinstance(error := results.errors.get(row), TrustLoraError):
                errors[place] = error
                del inputs[place]
            elif error:
                raise error
        if not inputs:
            return Classified(plan, runtime.labels, [], np.zeros((0, 1)), NO_DECISIONS, errors)
        if not are_finite(results.arrays):
            raise InvalidPolicy(
                f"The mix {plan.mix.id} overflows the network. Lower the policy's weights, "
                "or roll the adapter back."
            )
        outputs = [array.astype(np.float64) for array in results.arrays]
        decisions = plan.decider.decide(*outputs)
        return Classified(plan, runtime.labels, [*inputs.values()], outputs[0], decisions, errors)

    async def _trust(
        self, tenant: Tenant, found: Classified, observer: DriftMonitor | None
    ) -> list[Trust]:
        plan, runtime = found.plan, tenant.runtime
        pixels, images = zip(*found.inputs, strict=True)
        job = runtime.submit(tenant.name, plan.mix, pixels, trust=True)
        scores, steps = (await _result(job)).complete_arrays()
        if not are_finite([scores]):
            raise InvalidPolicy(f"TRUST overflows under the mix {plan.mix.id}. Lower its weights.")
        reference = await _result(
            runtime.trust_references.find(
                plan.source, plan.mix, plan.decider.table, may_make=plan is tenant.plan
            )
        )
        if observer:
            observer.observe_trust(images, scores.tolist(), reference)
        places: list[float | None] = [None] * len(scores)
        if reference:
            places = reference.percentiles(scores, plan.decider.rule.traffic).tolist()
        return list(map(Trust, scores.tolist(), places, steps.tolist()))

    def _answers(
        self,
        tenant: Tenant,
        found: Classified,
        top_k: int,
        trusts: list[Trust] | None,
        observer: DriftMonitor | None,
        drift: bool,
    ) -> list[Answer]:
        plan, answers = found.plan, []
        for row, verdict in enumerate(found.verdicts(top_k, drift=drift)):
            accepted = verdict.reason is None
            audit, place = self._feedback.draw_audit(plan, observer, accepted=accepted)
            record = PredictionRecord(
                tenant=tenant.name,
                issued_at=time.time(),
                revision=tenant.revision,
                scale=plan.scale,
                promise=plan.promise,
                predicted=int(found.decisions.labels[row]),
                score=verdict.score,
                confidence=verdict.confidence,
                accepted=accepted,
                audit=audit,
                image=found.inputs[row].fingerprint,
                **place._asdict(),
            )
            signed, trust = self._signer.sign(record), trusts[row] if trusts else None
            answers.append(Answer(**vars(verdict), id=signed, audit=audit, trust=trust))
        return answers


async def _result(future: Future[_Value]) -> _Value:
    """Waits for another thread's future, which is cancelled if this wait is."""
    return future.result() if future.done() else await asyncio.wrap_future(future)
