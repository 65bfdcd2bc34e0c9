"""What the service holds in memory from each tenant's labels."""

import random
import threading

from trustlora.decision.audited import AuditedLabels
from trustlora.errors import InvalidModel, Unavailable
from trustlora.feedback import evidence
from trustlora.feedback.audit import Audit
from trustlora.feedback.label_store import Kind, LabelStore
from trustlora.feedback.recalibration_store import RecalibrationStore
from trustlora.feedback.response_rate import NO_SERIES, AuditCounter, AuditPlace
from trustlora.store.database import Database
from trustlora.tenants.plan import Plan, borrowed_reference, is_borrowed
from trustlora.tenants.tenant import Tenant

_MOST_VERDICTS = 256


class _Labelled:
    """What is known of one tenant's audited labels. It is replaced when more come."""

    def __init__(self, kinds: set[Kind]) -> None:
        self.kinds = kinds
        self.references = {reference for reference, _ in kinds}
        self.scales = {scale for _, scale in kinds}
        self.verdicts: dict[tuple[object, ...], bool] = {}
        self.audit: tuple[object, Audit] | None = None
        """With what it was worked out for."""


class FeedbackState:
    """Each tenant's audit, its recalibration, and the counts of its audited answers.

    The database holds the evidence. What follows from it is worked out when it is first needed,
    and again only after more labels have come.
    """

    def __init__(self, database: Database) -> None:
        self.label_store = LabelStore(database)
        self.recalibration_store = RecalibrationStore(database)
        self.recalibrations = self.recalibration_store.all()
        """By tenant and base: the labels of its last recalibration."""
        self._labelled = {name: _Labelled(own) for name, own in self.label_store.kinds().items()}
        self._counters: dict[str, tuple[str, AuditCounter]] = {}
        """By tenant, with the scale that each counts on."""
        self._auditing = threading.Lock()

    def draw_audit(
        self, tenant: Tenant, picture: int, *, accepted: bool, is_own: bool
    ) -> tuple[bool, AuditPlace]:
        """Draws whether an answer is audited, and gives its place among those that are.

        One that is not under the tenant's own α belongs to no series. A picture that the version
        was trained on is never audited, since it would flatter it.
        """
        plan = tenant.plan
        is_audited = random.random() < plan.policy.audit_rate
        is_audited = is_audited and not tenant.runtime.fingerprints.has_trained_on(picture)
        if not (is_audited and is_own):
            return is_audited, NO_SERIES
        scale, counter = self._counters.get(tenant.name, (None, None))
        if counter is None or scale != plan.scale:
            self._counters[tenant.name] = plan.scale, (counter := AuditCounter())
        return True, counter.count(accepted=accepted)

    def is_broken(self, tenant: str, plan: Plan, since: float) -> bool:
        """Whether a tenant's labels of answers after `since` speak against a plan."""
        if not (known := self._labelled.get(tenant)):
            return False
        # Plans with no labels of their own share one verdict, so a hot swap reads nothing.
        own = {plan.reference, borrowed_reference(plan.mix)} & known.references
        promise = plan.promise if known.scales & plan.scales.keys() else plan.threshold is None
        reference = None if is_borrowed(plan.reference) else plan.reference
        rule = plan.policy.max_risk, plan.decider.rule.accept_labels, plan.decider.rule.label_risks
        key = reference, frozenset(own), promise, *rule, since
        if (verdict := known.verdicts.get(key)) is None:
            if len(known.verdicts) >= _MOST_VERDICTS:
                known.verdicts.clear()
            verdict = evidence.is_broken(self.label_store, tenant, plan, known.kinds, since)
            known.verdicts[key] = verdict
        return verdict

    def audit(self, tenant: Tenant) -> Audit:
        if not (known := self._labelled.get(tenant.name)):
            return evidence.audit(None, tenant)
        key = tenant.plan.reference, tenant.plan.promise, tenant.is_broken, tenant.monitor
        with self._auditing:
            if known.audit is None or known.audit[0] != key:
                known.audit = key, evidence.audit(self.label_store, tenant)
            return known.audit[1]

    def audit_if_readable(self, tenant: Tenant) -> Audit | None:
        """As `audit`, but None where the database fails, and for a tenant with no labels."""
        try:
            return self.audit(tenant) if tenant.name in self._labelled else None
        except Unavailable:
            return None

    def adopt_old_labels(self, tenant: str, plan: Plan) -> None:
        """Ties an earlier release's labels of this very promise to its plan, to outlast edits."""
        known = self._labelled.get(tenant)
        if known and None in known.references and self.label_store.adopt(tenant, plan):
            self.follow_labels(tenant)

    def follow_labels(self, tenant: str) -> None:
        if kinds := self.label_store.kinds(tenant).get(tenant):
            self._labelled[tenant] = _Labelled(kinds)
        else:
            self._labelled.pop(tenant, None)

    def recalibration(self, tenant: str, base: str) -> AuditedLabels | None:
        if isinstance(labels := self.recalibrations.get(tenant, {}).get(base), InvalidModel):
            raise labels
        return labels

    def follow(self, tenant: str) -> None:
        """Takes up the tenant's stored recalibrations."""
        known = self.recalibrations.get(tenant, {})
        self.recalibrations[tenant] = self.recalibration_store.of(tenant, known)

    def set_recalibration(self, tenant: str, base: str, labels: AuditedLabels | None) -> None:
        others = {b: own for b, own in self.recalibrations.get(tenant, {}).items() if b != base}
        self.recalibrations[tenant] = others | ({base: labels} if labels else {})

    def forget(self, tenant: str) -> None:
        for held in (self._labelled, self._counters, self.recalibrations):
            held.pop(tenant, None)
