"""A request's path: bytes, image, queue, logits and features, score, decision."""

import asyncio
import os
import random
import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal
from weakref import WeakValueDictionary

import numpy as np
from scipy.special import softmax

from trustlora.calibration.tables import all_finite
from trustlora.decision.arrays import Floats
from trustlora.decision.decider import Reason, Verdict
from trustlora.engine.admission import Admission
from trustlora.engine.torch_backend import TorchBackend
from trustlora.engine.worker import Worker
from trustlora.errors import InvalidPolicy, TooLarge, TrustLoraError
from trustlora.images.decode import decode
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.model.folder import Model
from trustlora.monitoring.metrics import Metrics
from trustlora.serving.plan import Plan
from trustlora.settings import Settings

# No tenant can have this name, so the service's own work takes its own turn in the queue.
_OWN_LANE = ""
_DECODERS = min(os.cpu_count() or 1, 16)


@dataclass(frozen=True)
class Candidate:
    label: str
    probability: float


@dataclass(frozen=True)
class Answer:
    id: str
    label: str
    decision: Literal["accept", "reject"]
    reason: Reason | None
    confidence: float
    score: float
    threshold: float | None
    audit: bool
    top: list[Candidate]


class Predictor:
    def __init__(self, model: Model, settings: Settings, metrics: Metrics) -> None:
        self._labels = model.manifest.labels
        self._preprocessing = model.manifest.preprocessing
        self._settings = settings
        self._metrics = metrics
        self._admission = Admission(settings.queue_size)
        metrics.queue_images.set_function(lambda: self._admission.total)
        self._decoders = ThreadPoolExecutor(_DECODERS, "trustlora-decoder")
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        backend = TorchBackend(model.network, settings.cache_bytes, metrics)
        self.worker = Worker(backend, settings.max_batch_size, metrics)

    async def predict(
        self, tenant: str, plan: Plan, images: Sequence[bytes | TrustLoraError], top_k: int
    ) -> list[Answer | TrustLoraError]:
        """An answer or an error in each image's place. An error that comes in passes through."""
        # A tenant has only so many images in the pool at once, so others never wait behind a flood.
        turns = self._turns.setdefault(tenant, asyncio.Semaphore(2 * _DECODERS))

        async def prepare(image: bytes | TrustLoraError) -> Pixels | TrustLoraError:
            async with turns:
                return await asyncio.wrap_future(self._decoders.submit(self._prepare, image))

        with self._admission.hold(tenant, len(images)):
            prepared = await asyncio.gather(*map(prepare, images))
            sound = [pixels for pixels in prepared if not isinstance(pixels, TrustLoraError)]
            futures = self.worker.submit(tenant, plan.mix, sound)
            outputs = await asyncio.gather(*map(asyncio.wrap_future, futures))
        answers = iter(self._answer(tenant, plan, outputs, top_k) if outputs else ())
        return [item if isinstance(item, TrustLoraError) else next(answers) for item in prepared]

    def runs_finitely(self, mix: Mix) -> bool:
        """Tries a mix on one image, which also leaves its merged weights in the cache."""
        size = self._preprocessing.input_size
        noise = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
        return all_finite(*self.worker.submit(_OWN_LANE, mix, [noise])[0].result())

    def close(self) -> None:
        self._decoders.shutdown()
        self.worker.close()

    def _prepare(self, image: bytes | TrustLoraError) -> Pixels | TrustLoraError:
        if isinstance(image, TrustLoraError):
            return image
        if len(image) > (limit := self._settings.max_image_bytes):
            return TooLarge(
                f"The image is {len(image):,} bytes, over the limit of {limit:,}. "
                "Shrink it, or raise --max-image-bytes."
            )
        try:
            picture = decode(image, self._settings.max_image_pixels)
        except TrustLoraError as error:
            return error
        return self._preprocessing.enlarge(self._preprocessing.view(picture))

    def _answer(
        self, tenant: str, plan: Plan, outputs: Sequence[tuple[Floats, Floats]], top_k: int
    ) -> list[Answer]:
        logits, features = (np.stack(column) for column in zip(*outputs, strict=True))
        if not all_finite(logits, features):
            raise InvalidPolicy(
                f"The mix {plan.mix.id} overflows the network. Lower the policy's weights, "
                "or roll the adapter back."
            )
        verdicts = plan.decider.decide(logits, features)
        probabilities = softmax(logits.astype(np.float64), axis=1)
        answers = [
            self._describe(plan, verdict, row, top_k)
            for verdict, row in zip(verdicts, probabilities, strict=True)
        ]
        for answer in answers:
            self._metrics.count_prediction(tenant, answer.decision)
        return answers

    def _describe(self, plan: Plan, verdict: Verdict, probabilities: Floats, top_k: int) -> Answer:
        likeliest = np.argsort(-probabilities, kind="stable")[:top_k]
        return Answer(
            id=secrets.token_urlsafe(12),
            label=self._labels[verdict.label],
            decision="reject" if verdict.reason else "accept",
            reason=verdict.reason,
            confidence=verdict.confidence,
            score=verdict.score,
            threshold=plan.threshold,
            audit=random.random() < plan.policy.audit_rate,
            top=[Candidate(self._labels[i], float(probabilities[i])) for i in likeliest],
        )
