"""What the service holds in memory from each tenant's labels."""

import random
import threading
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np

from trustlora.decision.audited import AuditedLabels
from trustlora.errors import Unavailable
from trustlora.feedback.audit import MOST_LABELS, Audit, summarise
from trustlora.feedback.label_store import LabelStore
from trustlora.feedback.recalibration_store import RecalibrationStore
from trustlora.feedback.response_rate import NO_SERIES, AuditCounter, AuditPlace
from trustlora.monitoring.drift_monitor import DriftMonitor
from trustlora.store.database import Database
from trustlora.tenants.plan import Plan


class FeedbackState:
    """Each tenant's audit, its recalibration, and the counts of its audited answers.

    An audit is worked out again only when labels come, or when the tenant's promise changes.
    """

    def __init__(self, database: Database, base_digest: str) -> None:
        self.label_store = LabelStore(database)
        self.recalibration_store = RecalibrationStore(database, base_digest)
        self.recalibrations: dict[str, AuditedLabels] = self.recalibration_store.all()
        """By tenant: the labels of its last recalibration."""
        self._labelled = self.label_store.tenants()
        self._audits: dict[str, tuple[str, Audit]] = {}
        """By tenant, with the promise that each is of."""
        self._outdated: set[str] = set()
        # A series of counts lasts as long as scores stay comparable, just as a drift monitor does.
        self._counters: WeakKeyDictionary[DriftMonitor, AuditCounter] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def draw_audit(
        self, plan: Plan, monitor: DriftMonitor | None, *, accepted: bool
    ) -> tuple[bool, AuditPlace]:
        """Draws whether an answer is audited, and gives its place among those that are.

        An answer that no `monitor` observed belongs to no series.
        """
        is_audited = random.random() < plan.policy.audit_rate
        if not (is_audited and monitor):
            return is_audited, NO_SERIES
        return True, self._counters.setdefault(monitor, AuditCounter()).count(accepted=accepted)

    def audit(self, tenant: str, plan: Plan) -> Audit:
        with self._lock:
            promise, audit = self._audits.get(tenant, (None, None))
            if audit is None or promise != plan.promise or tenant in self._outdated:
                audit = self._work_out(tenant, plan)
                self._audits[tenant] = plan.promise, audit
                self._outdated.discard(tenant)
            return audit

    def last_known_audit(self, tenant: str, plan: Plan) -> Audit | None:
        """As `audit`, but it never fails with the database. None for a tenant with no labels."""
        try:
            return self.audit(tenant, plan) if tenant in self._labelled else None
        except Unavailable:
            promise, audit = self._audits.get(tenant, (None, None))
            return audit if promise == plan.promise else None

    def labels_came(self, tenants: Iterable[str]) -> None:
        with self._lock:
            for tenant in tenants:
                self._labelled.add(tenant)
                self._outdated.add(tenant)

    def follow(self, tenant: str) -> None:
        """Takes up the tenant's stored recalibration."""
        if stored := self.recalibration_store.of(tenant, self.recalibrations.get(tenant)):
            self.recalibrations[tenant] = stored
        else:
            self.recalibrations.pop(tenant, None)

    def forget(self, tenant: str) -> None:
        with self._lock:
            self._labelled.discard(tenant)
            self._outdated.discard(tenant)
            self._audits.pop(tenant, None)
            self.recalibrations.pop(tenant, None)

    def _work_out(self, tenant: str, plan: Plan) -> Audit:
        max_risk = plan.policy.max_risk
        if tenant not in self._labelled:
            return summarise(np.zeros(0, bool), 0, np.zeros(0), np.zeros(0, bool), max_risk)
        every, accepted, total = self.label_store.audited(tenant, plan.promise, MOST_LABELS)
        earlier = total - len(accepted)
        return summarise(accepted.wrong, earlier, every.confidence, every.wrong, max_risk)
