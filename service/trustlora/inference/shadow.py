"""Shadowing: a second version sees a tenant's images, once their answers have been given."""

import logging
import random
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from trustlora.background import BackgroundLoop
from trustlora.calibration.background import Calibrator
from trustlora.errors import TrustLoraError
from trustlora.feedback.prediction_ids import PredictionRecord
from trustlora.feedback.shadow_store import ShadowAnswer, ShadowStore
from trustlora.inference.decoder import DecoderPool
from trustlora.inference.rescoring import on_version, rescore
from trustlora.monitoring.metrics import Metrics
from trustlora.tenants.admission import AdmissionController
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.tenant import Tenant

_LOOK_SECONDS = 0.02
_STORE_SECONDS = 0.5
_MOST_WAITING, _MOST_WAITING_BYTES = 2048, 64 << 20
# A request that arrives meanwhile waits for at most this many images.
_BATCH = 4
# Of the time, while requests are waiting.
_SHARE_UNDER_LOAD = 0.04
# A pause in the traffic that is shorter is only a caller between two requests.
_QUIET_SECONDS = 0.05
_ROWS_BETWEEN_TRIMS = 2000

_log = logging.getLogger(__name__)


class _Image(NamedTuple):
    tenant: Tenant
    file: bytes
    record: PredictionRecord


class ShadowRunner:
    """Runs images through their tenants' shadow versions, and stores both answers.

    It takes what time the requests leave, and drops what does not fit in its buffer. Audited
    images go first and are dropped last, since only those will have labels.
    """

    def __init__(
        self,
        tenants: TenantManager,
        admission: AdmissionController,
        decoder: DecoderPool,
        calibrator: Calibrator,
        store: ShadowStore,
        metrics: Metrics,
    ) -> None:
        self.loop = BackgroundLoop("shadow", self._step, _LOOK_SECONDS)
        self.store = store
        self._tenants = tenants
        self._admission = admission
        self._decoder = decoder
        self._calibrator = calibrator
        self._dropped = metrics.shadow_images.labels("dropped")
        self._answered = metrics.shadow_images.labels("answered")
        self._audited: deque[_Image] = deque()
        self._others: deque[_Image] = deque()
        self._bytes = 0
        self._lock = threading.Lock()
        self._busy_at = self._resume_at = self._stored_at = 0.0
        self._unstored: dict[tuple[str, int], list[ShadowAnswer]] = defaultdict(list)
        """By tenant and its first revision."""
        self._untrimmed: Counter[str] = Counter()

    def offer(
        self, tenant: Tenant, files: Sequence[bytes], records: Sequence[PredictionRecord]
    ) -> None:
        """Takes a request's answered images. It costs the request next to nothing."""
        policy = tenant.plan.policy
        if policy.shadow in (None, tenant.serving_version):
            return
        dropped = 0
        with self._lock:
            for file, record in zip(files, records, strict=True):
                if record.audit or random.random() < policy.shadow_share:
                    waiting = self._audited if record.audit else self._others
                    waiting.append(_Image(tenant, file, record))
                    self._bytes += len(file)
            while (
                self._bytes > _MOST_WAITING_BYTES
                or len(self._audited) + len(self._others) > _MOST_WAITING
            ):
                self._bytes -= len((self._others or self._audited).popleft().file)
                dropped += 1
        self._dropped.inc(dropped)

    def _step(self) -> None:
        while not self.loop.stopping.is_set():
            begun = time.monotonic()
            if self._admission.queue.total:
                self._busy_at = begun
            is_quiet = begun > self._busy_at + _QUIET_SECONDS
            if not (is_quiet or begun >= self._resume_at) or not (images := self._take()):
                break
            self._shadow(images)
            if time.monotonic() > self._stored_at + _STORE_SECONDS:
                self._store()
            self._resume_at = begun + (time.monotonic() - begun) / _SHARE_UNDER_LOAD
        if not (self._audited or self._others):
            self._store()

    def _take(self) -> list[_Image]:
        """The oldest waiting images that one plan answered."""
        with self._lock:
            waiting, images = self._audited or self._others, list[_Image]()
            while waiting and len(images) < _BATCH:
                if images and waiting[0].tenant is not images[0].tenant:
                    break
                images.append(waiting.popleft())
                self._bytes -= len(images[-1].file)
            return images

    def _shadow(self, images: list[_Image]) -> None:
        tenant, rows = images[0].tenant, []
        try:
            shadow = on_version(self._tenants, tenant, tenant.plan.policy.shadow)
            rows = self._answer(shadow, images)
        except TrustLoraError as error:  # The tenant's own answers stand, whatever the shadow does.
            _log.debug("The shadow of %s has no answer: %s", tenant.name, error)
        self._unstored[tenant.name, tenant.first_revision] += rows
        self._answered.inc(len(rows) // 2)
        self._dropped.inc(len(images) - len(rows) // 2)

    def _answer(self, shadow: Tenant, images: list[_Image]) -> list[ShadowAnswer]:
        """Two rows for each image that the shadow could answer: the tenant's own, and its."""
        plan, runtime = shadow.plan, shadow.runtime
        if plan.awaits_its_scale:  # Its scores would be on another.
            self._calibrator.request(f"shadow {shadow.name}", [plan], twins=True)
            return []
        rows = []
        for place, (label, score) in rescore(
            self._decoder, shadow, [i.file for i in images]
        ).items():
            image = images[place]
            first = image.record
            facts = first.nonce, first.issued_at, first.image, first.audit
            answer = image.tenant.runtime.labels[first.predicted]
            rows += [
                ShadowAnswer(shadow.name, plan.scale, *facts, runtime.labels[label], score),
                ShadowAnswer(shadow.name, first.scale, *facts, answer, first.score),
            ]
        return rows

    def _store(self) -> None:
        unstored, self._unstored = self._unstored, defaultdict(list)
        self._stored_at = time.monotonic()
        for (name, first_revision), rows in unstored.items():
            # Under the lock, so that no row outlives a tenant that this replica deletes.
            with self._tenants.state_lock, suppress(TrustLoraError):
                if rows and self._tenants.get(name).first_revision == first_revision:
                    self.store.add(name, rows)
                    self._untrimmed[name] += len(rows)
                    if self._untrimmed[name] >= _ROWS_BETWEEN_TRIMS:
                        del self._untrimmed[name]
                        self.store.trim(name)
