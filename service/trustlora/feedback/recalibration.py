"""Recalibration: sets a tenant's threshold from its own audited labels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

import numpy as np

from trustlora.decision import certify
from trustlora.decision.arrays import Flags, Floats
from trustlora.decision.audited import (
    FEWEST_FOR_CONFIDENCE,
    FEWEST_LABELS,
    AuditedLabels,
    failure_chance,
)
from trustlora.errors import Conflict, InvalidPolicy, TooFewLabels, Uncertifiable
from trustlora.feedback.label_store import Labels
from trustlora.feedback.response_rate import ResponseRate
from trustlora.feedback.state import FeedbackState
from trustlora.monitoring.drift import LOW_SHARE
from trustlora.monitoring.onset import last_rise
from trustlora.store.tenants import RECALIBRATE
from trustlora.tenants.edits import Edited
from trustlora.tenants.impact import Proposal, WriteContext
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.plan import Plan, short_digest
from trustlora.tenants.tenant import Tenant

_MOST_LABELS = 20_000


@dataclass(frozen=True)
class Recalibration:
    """The outcome of a recalibration: the tenant after it, and the labels behind it."""

    edited: Edited
    labels_used: int
    labels_passed_over: int
    since: datetime


def last_shift(tenant: Tenant, times: Floats, scores: Floats, passed: Flags, wrong: Flags) -> int:
    """The place of the last shift among some answers on a tenant's scale, each array `(n,)`.

    The answers before it would make the traffic look too easy.
    """
    by_scores = last_rise(tenant.plan.baseline.percentiles(scores) < LOW_SHARE)
    rise = last_rise(wrong[passed])
    by_errors = int(np.flatnonzero(passed)[rise]) if rise else 0
    alarm = tenant.monitor.alarms.against(tenant.plan)
    return max(by_scores, by_errors, int(np.searchsorted(times, alarm.onset if alarm else 0)))


def since_the_shift(labels: Labels, tenant: Tenant) -> Labels:
    start = last_shift(tenant, labels.issued_at, labels.score, labels.passed, labels.wrong)
    return labels.take(slice(start, None))


class Recalibrator:
    """Chooses the labels that may certify a tenant's threshold, tests it on them, and stores it."""

    def __init__(self, tenants: TenantManager, feedback: FeedbackState) -> None:
        self._tenants = tenants
        self._feedback = feedback
        self._store = feedback.recalibration_store

    def recalibrate(self, name: str, writer: WriteContext, since: datetime | None) -> Recalibration:
        with self._tenants.writing():
            tenant = self._tenants.get(name)
            self._tenants.check_revision(name, writer)
            tenant = self._on_the_labelled_path(tenant, since)
            labels, passed_over = self._choose_labels(tenant, since)
            present, distinct = tenant.plan, labels.distinct()
            question = short_digest(
                present.promise, distinct.nonce.tolist(), distinct.wrong.tolist()
            )
            number = self._store.earlier_tries(name, present.scale, question)
            times = float(labels.issued_at[0]), float(np.quantile(distinct.issued_at, 0.1))
            columns = distinct.score, distinct.predicted, distinct.wrong
            audited = AuditedLabels(present.scale, *columns, failure_chance(number), *times)
            after = self._tenants.propose(name, present.policy, basis=(present.source, audited))
            if after.plan.calibration != "certified":
                # Also in a dry run, or one could look after every label until the test passed.
                self._store.record_try(name, present.scale, question, number)
            _check_outcome(after.plan, audited)

            def store() -> None:
                self._store.save(name, tenant.runtime.model.digest, audited)
                self._store.spend(name, audited.scale, labels)

            cause = f"Its threshold was set from {len(distinct):,} audited labels."
            proposal = self._proposal(RECALIBRATE, cause, after, store, is_revision=True)
            impact = self._tenants.commit(replace(proposal, is_cure=True), writer)
            edited = Edited(after if writer.dry_run else self._tenants.get(name), impact)
            oldest = datetime.fromtimestamp(audited.since, UTC)
            return Recalibration(edited, len(distinct), passed_over, oldest)

    def install(self, name: str, base: str, audited: AuditedLabels, key: str | None) -> None:
        """Has labels set a tenant's threshold on one base, now or once that serves the tenant.

        The caller holds the write lock.
        """
        tenant, store = self._tenants.get(name), partial(self._store.save, name, base, audited)
        if tenant.runtime.model.digest != base:
            store()
            self._feedback.set_recalibration(name, base, audited)
            return
        after = self._tenants.propose(name, tenant.plan.policy, basis=(tenant.basis[0], audited))
        cause = f"Its threshold was set from {len(audited):,} kept, audited pictures."
        proposal = self._proposal(RECALIBRATE, cause, after, store, is_revision=True)
        self._tenants.commit(proposal, WriteContext(key))

    def correct(self, name: str, labels: Mapping[int, str | None], key: str | None) -> None:
        """Tests a tenant's recalibrations again, if new labels for some pictures contradict them.

        One that no longer gives a threshold is withdrawn. The caller holds the write lock.
        """
        tenant = self._tenants.get(name)
        for base, audited in self._feedback.recalibrations.get(name, {}).items():
            if not (labels and isinstance(audited, AuditedLabels)):
                continue
            corrected = self._corrected(name, base, audited, labels)
            if not (count := np.count_nonzero(corrected.wrong != audited.wrong)):
                continue
            if audited is tenant.basis[1]:
                self._replace(tenant, corrected, int(count), key)
            else:  # It is another version's, which a rollback may bring back.
                self._store.save(name, base, corrected)
                self._feedback.set_recalibration(name, base, corrected)

    def _corrected(
        self, name: str, base: str, audited: AuditedLabels, labels: Mapping[int, str | None]
    ) -> AuditedLabels:
        versions = self._tenants.registry.catalog.ever()
        if not (names := next((own.labels for own in versions if own.base == base), None)):
            return audited
        spent = self._feedback.label_store.spent(name, audited.scale, list(labels))
        wrong = audited.wrong.copy()
        for image, score, predicted in zip(spent.image, spent.score, spent.predicted, strict=True):
            # A recalibration keeps no ids, but its answers' scores tell them apart.
            is_it = (audited.scores == score) & (audited.predicted == predicted)
            wrong[is_it] = labels[image] != names[predicted]
        for row in self._feedback.label_store.rescored(name, audited.scale, list(labels)):
            wrong[audited.scores == row.score] = labels[row.image] != row.answer
        return replace(audited, wrong=wrong)

    def _replace(
        self, tenant: Tenant, corrected: AuditedLabels, count: int, key: str | None
    ) -> None:
        name, policy, source = tenant.name, tenant.plan.policy, tenant.basis[0]
        after = self._tenants.propose(name, policy, basis=(source, corrected))
        action, outcome = "correct_labels", "its threshold was set again"
        if after.plan.decider.audited and after.plan.threshold is None:
            after = self._tenants.propose(name, policy, basis=(source, None))
            action, outcome = "withdraw_recalibration", "they no longer support a threshold"
        cause = f"{count:,} labels of its recalibration were corrected, and {outcome}."
        store = partial(self._store.save, name, after.runtime.model.digest, after.basis[1])
        self._tenants.commit(self._proposal(action, cause, after, store), WriteContext(key))

    def _on_the_labelled_path(self, tenant: Tenant, since: datetime | None) -> Tenant:
        """The tenant in whichever precision gave more of its labels. It reads no label's value."""
        if not (other := tenant.plan.alternative):
            return tenant
        start = since.timestamp() if since else 0

        def count(plan: Plan) -> int:
            return len(self._store.unused_labels(tenant.name, plan.scale, start, _MOST_LABELS))

        return replace(tenant, plan=max(tenant.plan, other, key=count))

    def _choose_labels(self, tenant: Tenant, since: datetime | None) -> tuple[Labels, int]:
        """The labels to use, and how many were passed over as being from before a shift."""
        plan = tenant.plan
        if plan.policy_error:
            raise InvalidPolicy(plan.policy_error)
        if plan.awaits_table and not plan.is_exact:
            raise Conflict(
                "The table for this tenant's mix is still being made, and will change its "
                "scores. Wait until `calibrating` is false, and gather labels from then on."
            )
        start = since.timestamp() if since else 0
        unused = self._store.unused_labels(tenant.name, plan.scale, start, _MOST_LABELS)
        labels = unused if since else since_the_shift(unused, tenant)
        try:
            _check_count(labels.distinct(), passed_over := len(unused) - len(labels), plan)
        except TooFewLabels as error:
            raise TooFewLabels(f"{error}{self._on_other_paths(tenant, start)}") from None
        _check_response_rate(ResponseRate.of(labels))
        return labels, passed_over

    def _on_other_paths(self, tenant: Tenant, start: float) -> str:
        """Words on the unused labels that another precision or decoder has left, if any."""
        plan, words = tenant.plan, ""
        for scale, path in plan.scales.items():
            count = len(self._store.unused_labels(tenant.name, scale, start, _MOST_LABELS))
            if count and path != plan.path:
                words += (
                    f" Another {count:,} are of answers {path.unlike(plan.path)}, and can certify "
                    "only those."
                )
        return words

    def _proposal(
        self,
        action: str,
        cause: str,
        after: Tenant,
        store: Callable[[], None],
        is_revision: bool = False,
    ) -> Proposal:
        base = after.runtime.model.digest
        apply = partial(self._feedback.set_recalibration, after.name, base, after.basis[1])
        subject = f"tenant {after.name}"
        return Proposal(action, cause, {after.name: after}, subject, is_revision, store, apply)


def _check_outcome(plan: Plan, audited: AuditedLabels) -> None:
    if plan.policy.threshold is not None and not audited.can_fit_confidence:
        raise TooFewLabels(
            "A `threshold` is a confidence, and fitting that takes labels of "
            f"{FEWEST_FOR_CONFIDENCE} right and as many wrong answers. Send more."
        )
    if plan.threshold is None:
        raise Uncertifiable(f"{plan.why_nothing_is_accepted} No label was used up.")


def _check_response_rate(rate: ResponseRate) -> None:
    if rate.lacks_rejected:
        raise TooFewLabels(
            f"Of the audited answers, {rate.accepted_labelled:,} of {rate.accepted:,} "
            f"accepted ones have a label, but only {rate.rejected_labelled:,} of "
            f"{rate.rejected:,} rejected ones. A threshold from those would be too lenient. "
            "Label the rejected ones too."
        )


def _check_count(labels: Labels, passed_over: int, plan: Plan) -> None:
    """Raises if there are too few labels. It reads no label's value, so it counts as no try."""
    needed, policy = FEWEST_LABELS, plan.policy
    if policy.max_risk is not None and not policy.allow_estimate:
        flawless = certify.fewest_accepted(policy.max_risk, failure_chance(0) / certify.STARTS)
        # With no table, some labels only choose the thresholds, and do that roughly.
        needed = max(needed, flawless * (2 if plan.decider.table.is_empty else 1))
    if len(labels) >= needed:
        return
    older = f", and {passed_over:,} from before its traffic shifted" if passed_over else ""
    raise TooFewLabels(
        f"The tenant has {len(labels):,} unused labels of distinct, audited images on its "
        f"present mix{older}. It takes at least {needed - len(labels):,} more, and more still if "
        "some answers are wrong. Send them to /v1/feedback. A higher audit_rate gets them sooner."
    )
