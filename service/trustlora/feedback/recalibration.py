"""Recalibration: sets a tenant's threshold from its own audited labels."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import numpy as np

from trustlora.decision import certify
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
from trustlora.monitoring.drift_monitor import DriftMonitor
from trustlora.monitoring.onset import last_rise
from trustlora.tenants.manager import Tenant, TenantManager, WriteContext
from trustlora.tenants.plan import Plan, short_digest

_MOST_LABELS = 20_000


@dataclass(frozen=True)
class Recalibration:
    """The outcome of a recalibration: the tenant after it, and the labels behind it."""

    tenant: Tenant
    labels_used: int
    labels_passed_over: int
    since: datetime


def since_the_shift(labels: Labels, monitor: DriftMonitor) -> Labels:
    """The labels from after the last shift. Earlier ones would make traffic look too easy."""
    by_scores = last_rise(monitor.baseline.percentiles(labels.score) < LOW_SHARE)
    accepted = np.flatnonzero(labels.accepted)
    rise = last_rise(labels.wrong[accepted])
    by_errors = int(accepted[rise]) if rise else 0
    by_alarm = int(np.searchsorted(labels.issued_at, monitor.onset or 0))
    return labels.take(slice(max(by_scores, by_errors, by_alarm), None))


class Recalibrator:
    """Chooses the labels that may certify a tenant's threshold, tests it on them, and stores it."""

    def __init__(self, tenants: TenantManager, feedback: FeedbackState) -> None:
        self._tenants = tenants
        self._store = feedback.recalibration_store

    def recalibrate(self, name: str, writer: WriteContext, since: datetime | None) -> Recalibration:
        with self._tenants.writing():
            tenant = self._tenants.get(name)
            self._tenants.check_revision(name, writer)
            present = tenant.plan
            if present.policy_error:
                raise InvalidPolicy(present.policy_error)
            if present.awaits_table:
                raise Conflict(
                    "The table for this tenant's mix is still being made, and will change its "
                    "scores. Wait until `calibrating` is false, and gather labels from then on."
                )
            start = since.timestamp() if since else 0
            labels = unused = self._store.unused_labels(name, present.scale, start, _MOST_LABELS)
            if since is None and (monitor := self._tenants.monitors.drift_monitor(name, present)):
                labels = since_the_shift(unused, monitor)
            distinct, passed_over = labels.distinct(), len(unused) - len(labels)
            _check_count(distinct, passed_over, present)
            _check_response_rate(ResponseRate.of(labels))

            question = short_digest(
                present.promise, distinct.nonce.tolist(), distinct.wrong.tolist()
            )
            chance = failure_chance(self._store.begin_try(name, present.scale, question))
            audited = AuditedLabels(
                present.scale, distinct.score, distinct.predicted, distinct.wrong, chance
            )
            if present.policy.threshold is not None and not audited.can_fit_confidence:
                raise TooFewLabels(
                    "A `threshold` is a confidence, and fitting that takes labels of "
                    f"{FEWEST_FOR_CONFIDENCE} right and as many wrong answers. Send more."
                )
            plan = self._tenants.planner.plan(
                present.policy, tenant.adapters, present.source, audited
            )
            if plan.threshold is None:
                raise Uncertifiable(f"{plan.why_nothing_is_accepted} No label was used up.")
            store = partial(self._store.save, name, audited, labels)
            return Recalibration(
                self._tenants.recalibrated(name, plan, store, writer),
                len(distinct),
                passed_over,
                datetime.fromtimestamp(labels.issued_at[0], UTC),
            )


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
