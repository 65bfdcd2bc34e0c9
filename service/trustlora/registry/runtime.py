"""A request's path: bytes, image, queue, logits and features, score, decision."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trustlora.calibration.tables import all_finite
from trustlora.decision.decider import Verdict
from trustlora.engine.autotune import choose_backend
from trustlora.engine.executor import Executor
from trustlora.engine.inputs import Image
from trustlora.engine.reference import ReferenceRunner
from trustlora.engine.scheduler import Scheduler
from trustlora.errors import InvalidPolicy, TrustLoraError
from trustlora.inference.answers import Candidate, Decisions
from trustlora.inference.decoder import Decoder, Prepared
from trustlora.inference.waiting import all_done
from trustlora.lora.mix import Mix
from trustlora.model.folder import Model
from trustlora.monitoring.metrics import Metrics
from trustlora.settings import Settings
from trustlora.tenants.admission import Admission
from trustlora.tenants.plan import Plan

# No tenant can have this name, so the service's own work takes its own turn in the queue.
_OWN_LANE = ""


@dataclass(frozen=True)
class Finding:
    """What the network and a plan make of one image."""

    verdict: Verdict
    top: list[Candidate]
    image: Image
    fingerprint: int


class Predictor:
    def __init__(self, model: Model, settings: Settings, metrics: Metrics) -> None:
        self._decisions = Decisions(model.manifest.labels)
        self._size = model.manifest.preprocessing.input_size
        # It counts images from before decoding, which is work and memory too.
        self.admission = Admission(settings.queue_size, "queue", "--queue-size")
        metrics.queue_images.set_function(lambda: self.admission.total)
        self.decoder = Decoder(model.network, settings)
        self.setup = choose_backend(model, settings)
        engine = Executor(self.setup, model.manifest.preprocessing, settings.cache_bytes, metrics)
        self.worker = Scheduler(
            engine, ReferenceRunner(model.network), metrics, settings.worker_timeout
        )

    async def predict(
        self,
        tenant: str,
        plan: Plan,
        files: Sequence[bytes | TrustLoraError],
        top_k: int,
        *,
        needs_pixels: bool = False,
    ) -> list[Finding | TrustLoraError]:
        """A finding or an error in each image's place. An error that comes in passes through."""
        with self.admission.hold(tenant, len(files)):
            prepared = await self.decoder.prepare(tenant, files, needs_pixels=needs_pixels)
            sound = {place: p for place, p in enumerate(prepared) if isinstance(p, Prepared)}
            futures = self.worker.submit(tenant, plan.mix, [own.image for own in sound.values()])
            await all_done(futures)
        outcomes: dict[int, Finding | TrustLoraError] = {
            place: error
            for place, error in enumerate(prepared)
            if isinstance(error, TrustLoraError)
        }
        outputs = {}
        for place, future in zip(sound, futures, strict=True):
            try:
                outputs[place] = future.result()
            except TrustLoraError as error:
                outcomes[place] = error
        decided = await self._decisions.decide(plan.decider, list(outputs.values()), top_k)
        for place, own in zip(outputs, decided, strict=True):
            if own is None:
                raise InvalidPolicy(
                    f"The mix {plan.mix.id} overflows the network. Lower the policy's weights, "
                    "or roll the adapter back."
                )
            outcomes[place] = Finding(*own, sound[place].image, sound[place].fingerprint)
        return [outcomes[place] for place in range(len(files))]

    def runs_finitely(self, mix: Mix) -> bool:
        """Tries a mix on one image."""
        noise = np.random.default_rng(0).integers(0, 256, (self._size, self._size, 3), np.uint8)
        return all_finite(*self.worker.submit(_OWN_LANE, mix, [noise])[0].result())

    def close(self) -> None:
        self.decoder.close()
        self.worker.close()
