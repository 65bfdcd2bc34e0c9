"""A request's path: bytes, image, queue, logits and features, score, decision."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from scipy.special import softmax

from trustlora.calibration.tables import all_finite
from trustlora.decision.arrays import Floats
from trustlora.decision.decider import Verdict
from trustlora.engine.admission import Admission
from trustlora.engine.torch_backend import TorchBackend
from trustlora.engine.worker import Worker
from trustlora.errors import InvalidPolicy, TooLarge, TrustLoraError
from trustlora.images.copies import fingerprint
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
class Finding:
    """What the network and a plan make of one image."""

    verdict: Verdict
    top: list[Candidate]
    pixels: Pixels
    fingerprint: int


_Prepared = tuple[Pixels, int]


class Predictor:
    def __init__(self, model: Model, settings: Settings, metrics: Metrics) -> None:
        self._labels = model.manifest.labels
        self._preprocessing = model.manifest.preprocessing
        self._settings = settings
        self._admission = Admission(settings.queue_size)
        metrics.queue_images.set_function(lambda: self._admission.total)
        self._decoders = ThreadPoolExecutor(_DECODERS, "trustlora-decoder")
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        backend = TorchBackend(model.network, settings.cache_bytes, metrics)
        self.worker = Worker(backend, settings.max_batch_size, metrics)

    async def predict(
        self, tenant: str, plan: Plan, images: Sequence[bytes | TrustLoraError], top_k: int
    ) -> list[Finding | TrustLoraError]:
        """A finding or an error in each image's place. An error that comes in passes through."""
        # A tenant has only so many images in the pool at once, so others never wait behind a flood.
        turns = self._turns.setdefault(tenant, asyncio.Semaphore(2 * _DECODERS))

        async def prepare(image: bytes | TrustLoraError) -> _Prepared | TrustLoraError:
            async with turns:
                return await asyncio.wrap_future(self._decoders.submit(self._prepare, image))

        with self._admission.hold(tenant, len(images)):
            prepared = await asyncio.gather(*map(prepare, images))
            sound = [item for item in prepared if not isinstance(item, TrustLoraError)]
            futures = self.worker.submit(tenant, plan.mix, [pixels for pixels, _ in sound])
            outputs = await asyncio.gather(*map(asyncio.wrap_future, futures))
        decided = self._decide(plan, outputs, top_k)
        return [
            item if isinstance(item, TrustLoraError) else Finding(*next(decided), *item)
            for item in prepared
        ]

    def runs_finitely(self, mix: Mix) -> bool:
        """Tries a mix on one image, which also leaves its merged weights in the cache."""
        size = self._preprocessing.input_size
        noise = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
        return all_finite(*self.worker.submit(_OWN_LANE, mix, [noise])[0].result())

    def close(self) -> None:
        self._decoders.shutdown()
        self.worker.close()

    def _prepare(self, image: bytes | TrustLoraError) -> _Prepared | TrustLoraError:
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
        view = self._preprocessing.view(picture)
        return self._preprocessing.enlarge(view), fingerprint(view)

    def _decide(
        self, plan: Plan, outputs: Sequence[tuple[Floats, Floats]], top_k: int
    ) -> Iterator[tuple[Verdict, list[Candidate]]]:
        logits, features = (np.stack(column) for column in zip(*outputs, strict=True))
        if not all_finite(logits, features):
            raise InvalidPolicy(
                f"The mix {plan.mix.id} overflows the network. Lower the policy's weights, "
                "or roll the adapter back."
            )
        probabilities = softmax(logits.astype(np.float64), axis=1)
        for verdict, row in zip(plan.decider.decide(logits, features), probabilities, strict=True):
            likeliest = np.argsort(-row, kind="stable")[:top_k]
            yield verdict, [Candidate(self._labels[i], float(row[i])) for i in likeliest]
