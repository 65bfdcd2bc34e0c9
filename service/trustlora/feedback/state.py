"""Each tenant's audit of its present promise, worked out again only when labels come."""

import threading
from collections.abc import Iterable

import numpy as np

from trustlora.errors import Unavailable
from trustlora.feedback.audit import MOST_LABELS, Audit, summarise
from trustlora.feedback.label_store import LabelStore
from trustlora.tenants.plan import Plan


class Auditor:
    def __init__(self, store: LabelStore) -> None:
        self._store = store
        self._labelled = store.tenants()
        self._audits: dict[str, tuple[str, Audit]] = {}
        self._outdated: set[str] = set()
        self._lock = threading.Lock()

    def of(self, tenant: str, plan: Plan) -> Audit:
        with self._lock:
            promise, audit = self._audits.get(tenant, (None, None))
            if audit is None or promise != plan.promise or tenant in self._outdated:
                audit = self._work_out(tenant, plan)
                self._audits[tenant] = plan.promise, audit
                self._outdated.discard(tenant)
            return audit

    def last_known(self, tenant: str, plan: Plan) -> Audit | None:
        """For a scrape, which must not fail with the database. None for a tenant with no labels."""
        try:
            return self.of(tenant, plan) if tenant in self._labelled else None
        except Unavailable:
            promise, audit = self._audits.get(tenant, (None, None))
            return audit if promise == plan.promise else None

    def labels_came(self, tenants: Iterable[str]) -> None:
        with self._lock:
            for tenant in tenants:
                self._labelled.add(tenant)
                self._outdated.add(tenant)

    def forget(self, tenant: str) -> None:
        with self._lock:
            self._labelled.discard(tenant)
            self._outdated.discard(tenant)
            self._audits.pop(tenant, None)

    def _work_out(self, tenant: str, plan: Plan) -> Audit:
        max_risk = plan.policy.max_risk
        if tenant not in self._labelled:
            return summarise(np.zeros(0, bool), 0, np.zeros(0), np.zeros(0, bool), max_risk)
        every, accepted, total = self._store.audited(tenant, plan.promise, MOST_LABELS)
        earlier = total - len(accepted)
        return summarise(accepted.wrong, earlier, every.confidence, every.wrong, max_risk)
