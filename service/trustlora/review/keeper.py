"""Keeps a request's rejected and audited pictures, off the request's path."""

import threading
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np

from trustlora.background import BackgroundLoop
from trustlora.decision.arrays import Floats
from trustlora.decision.decider import Reason
from trustlora.decision.signals import unit
from trustlora.errors import Unavailable
from trustlora.feedback.prediction_ids import PredictionRecord
from trustlora.images.preprocess import Pixels
from trustlora.monitoring.metrics import Metrics
from trustlora.review.store import NewPicture, PictureStore
from trustlora.store.tenants import TenantStore
from trustlora.tenants.tenant import Tenant

_STORE_SECONDS = 0.5
_MOST_WAITING, _MOST_WAITING_BYTES = 10_000, 128 << 20
# Other writers wait for one such transaction at a time.
_MOST_AT_ONCE, _MOST_BYTES_AT_ONCE = 500, 16 << 20


class Offer(NamedTuple):
    """One answer that is to be kept."""

    tenant: Tenant
    record: PredictionRecord
    token: str
    reason: Reason | None
    file: bytes
    thumbnail: Pixels
    features: Floats


class PictureKeeper:
    """Holds pictures in a bounded buffer, and stores them in batches.

    While the database is down or its disk is full they wait, and then the oldest are lost.
    """

    def __init__(self, store: PictureStore, tenants: TenantStore, metrics: Metrics) -> None:
        self.loop = BackgroundLoop("keeper", self.flush, _STORE_SECONDS)
        self._store = store
        self._tenants = tenants
        self._outcomes = metrics.review_images
        self._waiting: deque[Offer] = deque()
        self._bytes = 0
        self._lock = threading.Lock()
        self._flushing = threading.Lock()

    def offer(self, offers: list[Offer]) -> None:
        lost = 0
        with self._lock:
            self._waiting += offers
            self._bytes += sum(len(offer.file) for offer in offers)
            while self._bytes > _MOST_WAITING_BYTES or len(self._waiting) > _MOST_WAITING:
                self._bytes -= len(self._waiting.popleft().file)
                lost += 1
        if lost:
            self._outcomes.labels("lost").inc(lost)

    def flush(self) -> None:
        """Stores what is waiting now. A reader calls it first, to see its own predictions."""
        with self._flushing:
            left = len(self._waiting)
            while left > 0 and (batch := self._take()):
                left -= len(batch)
                try:
                    self._write(batch)
                except Unavailable:
                    with self._lock:
                        self._waiting.extendleft(reversed(batch))
                        self._bytes += sum(len(offer.file) for offer in batch)
                    raise

    def _take(self) -> list[Offer]:
        batch: list[Offer] = []
        with self._lock:
            before = self._bytes
            while self._waiting and len(batch) < _MOST_AT_ONCE:
                batch.append(self._waiting.popleft())
                self._bytes -= len(batch[-1].file)
                if before - self._bytes > _MOST_BYTES_AT_ONCE:
                    break
        return batch

    def _write(self, batch: list[Offer]) -> None:
        by_tenant = defaultdict(list)
        for offer in batch:
            by_tenant[offer.tenant.name, offer.tenant.first_revision].append(_rows(offer))
        outcomes: Counter[str] = Counter()
        with self._store.database.transaction():
            for (name, first_revision), pictures in by_tenant.items():
                # Any replica may have deleted the tenant, or turned keeping off, since the answer.
                for stored, first in self._tenants.current(name):
                    if first == first_revision and stored.policy.get("keep_images") == "review":
                        outcomes += self._store.add(name, pictures)
        for outcome, count in outcomes.items():
            self._outcomes.labels(outcome).inc(count)


def _rows(offer: Offer) -> NewPicture:
    record, runtime = offer.record, offer.tenant.runtime
    key, point = {"tenant": record.tenant, "nonce": record.nonce}, unit(offer.features[None])[0]
    nearest = (unit(offer.tenant.plan.decider.table.scorer.means) @ point).max()
    facts = {
        "issued_at": record.issued_at,
        "token": offer.token,
        "image": record.image,
        "audit": record.audit,
        "reason": offer.reason,
        "answer": runtime.labels[record.predicted],
        "version": runtime.version.number,
        "size": len(offer.file),
        "status": "open",
        "leased_until": 0,
    }
    file = {
        "thumbnail": offer.thumbnail.tobytes(),
        "trunk": runtime.version.trunk,
        # Audited pictures are never shown in groups.
        "features": None if record.audit else point.astype(np.float16).tobytes(),
        "novelty": 1 - float(nearest),
        "content": bytes(offer.file),
    }
    return NewPicture(key | facts, key | file)
