"""TRUST scores for requests, and the references that give them a percentile."""

import asyncio
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from trustlora.calibration.sets import CalibrationImages
from trustlora.calibration.tables import Outputs, run_in_batches
from trustlora.decision.trust import TRUST, TrustReference
from trustlora.engine.scheduler import Scheduler
from trustlora.errors import InvalidPolicy, TrustLoraError, Unavailable
from trustlora.images.preprocess import Pixels, Preprocessing
from trustlora.lora.mix import Mix
from trustlora.model.table_file import parse_reference, serialise_reference
from trustlora.monitoring.metrics import Metrics
from trustlora.registry.runtime import Finding
from trustlora.settings import Settings
from trustlora.tenants.admission import Admission
from trustlora.tenants.plan import Plan

# References take minutes each on a CPU. A mix beyond these asks again with its next request.
_MOST_WAITING = 8
_MOST_KEPT = 1024
_SECONDS_AFTER_OUTAGE = 30

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trust:
    score: float
    percentile: float | None
    """From 0 to 1, among calibration images mixed as `traffic` says. None with no reference."""
    steps: int


class TrustScorer:
    def __init__(
        self, worker: Scheduler, preprocessing: Preprocessing, settings: Settings, metrics: Metrics
    ) -> None:
        self._worker = worker
        self._preprocessing = preprocessing
        # Its own bound, so that slow TRUST requests never fill the queue of ordinary ones.
        size = max(settings.trust_queue_size, settings.max_request_images)
        self.admission = Admission(size, "TRUST queue", "--trust-queue-size")
        metrics.trust_queue_images.set_function(lambda: self.admission.total)
        self._references: WeakKeyDictionary[CalibrationImages, dict[str, TrustReference]] = (
            WeakKeyDictionary()
        )
        self._waiting: set[tuple[CalibrationImages, str]] = set()
        self._failed: set[tuple[str, str]] = set()
        self._lock = threading.Lock()
        self._maker = ThreadPoolExecutor(1, "trustlora-trust-reference")
        # It may wait for the database, which ordinary requests' threads must not.
        self._finder = ThreadPoolExecutor(1, "trustlora-trust-finder")
        self._next_read = 0.0
        self._is_closing = False

    async def score(
        self, tenant: str, plan: Plan, findings: Sequence[Finding], *, may_calibrate: bool
    ) -> tuple[list[Trust], TrustReference | None]:
        futures = self._worker.submit_trust(
            tenant, plan.mix, [np.asarray(f.image) for f in findings]
        )
        scores, steps = zip(*await asyncio.gather(*map(asyncio.wrap_future, futures)), strict=True)
        if not np.isfinite(scores).all():
            raise InvalidPolicy(f"TRUST overflows under the mix {plan.mix.id}. Lower its weights.")
        reference = await asyncio.wrap_future(
            self._finder.submit(self._reference, plan, may_calibrate)
        )
        places: Sequence[float | None] = [None] * len(scores)
        if reference:
            places = reference.percentiles(np.array(scores), plan.decider.rule.traffic).tolist()
        return list(map(Trust, scores, places, steps)), reference

    def close(self) -> None:
        self._is_closing = True
        self._finder.shutdown()
        self._maker.shutdown(cancel_futures=True)

    def _reference(self, plan: Plan, may_calibrate: bool) -> TrustReference | None:
        """The mix's own. Until that is made, the one of the table that the plan borrows."""
        shipped, images = plan.decider.table.trust, plan.source.images
        shipped = shipped if shipped and shipped.settings == TRUST else None
        if images is None or (shipped and plan.is_exact):
            return shipped
        with self._lock:
            key = images, plan.mix.id
            own = self._references.get(images, {}).get(plan.mix.id)
            if own or key in self._waiting or (images.name, plan.mix.id) in self._failed:
                return own or shipped
            if time.monotonic() < self._next_read:
                return shipped
            try:
                own = _stored(images, plan.mix.id)
            except Unavailable:
                self._next_read = time.monotonic() + _SECONDS_AFTER_OUTAGE
                return shipped
            if own:
                self._keep(images, plan.mix.id, own)
            elif may_calibrate and len(self._waiting) < _MOST_WAITING and not self._is_closing:
                self._waiting.add(key)
                self._maker.submit(self._make, images, plan.mix)
            return own or shipped

    def _keep(self, images: CalibrationImages, mix: str, reference: TrustReference) -> None:
        kept = self._references.setdefault(images, {})
        if len(kept) >= _MOST_KEPT:
            del kept[next(iter(kept))]
        kept[mix] = reference

    def _make(self, images: CalibrationImages, mix: Mix) -> None:
        def run(views: list[Pixels]) -> Outputs:
            if self._is_closing:
                raise Unavailable("The service is shutting down.")
            pixels = list(map(self._preprocessing.enlarge, views))
            results = [future.result() for future in self._worker.submit_trust(None, mix, pixels)]
            scores, steps = np.array(results).T
            return scores, steps

        try:
            with images.open() as held_out:
                few = held_out.for_trust()
                scores, _ = run_in_batches(run, few.views(), self._worker.trust_batch_size)
            reference = TrustReference(TRUST, scores, few.kinds)
            with self._lock:
                self._keep(images, mix.id, reference)
            images.store.add_trust_reference(images.name, mix.id, serialise_reference(reference))
        except Unavailable:
            pass
        except Exception as error:
            is_defect = not isinstance(error, TrustLoraError)
            _log.error("The mix %s gets no TRUST reference: %s", mix.id, error, exc_info=is_defect)
            self._failed.add((images.name, mix.id))
        finally:
            with self._lock:
                self._waiting.discard((images, mix.id))


def _stored(images: CalibrationImages, mix: str) -> TrustReference | None:
    try:
        content = images.store.trust_reference(images.name, mix)
        reference = parse_reference(content) if content else None
    except Unavailable:
        raise
    except Exception as error:  # It can be made again, so a request need not fail.
        _log.warning("The stored TRUST reference of the mix %s cannot be read: %s", mix, error)
        return None
    return reference if reference and reference.settings == TRUST else None
