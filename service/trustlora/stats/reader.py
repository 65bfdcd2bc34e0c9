"""Statistics: what a tenant's traffic has been like, and whether its promise still holds."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, Literal, get_args

from trustlora.feedback.audit import Audit
from trustlora.feedback.evidence import broken_since
from trustlora.feedback.state import FeedbackState
from trustlora.monitoring.activity import SPANS, Counts, Span, latency, of_kind, total
from trustlora.monitoring.drift_monitor import Drift, ScoreHistogram
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.policy import Policy
from trustlora.tenants.tenant import Tenant

Health = Literal["uncalibrated", "broken", "drift", "repeats", "rejecting", "ok"]
"""The worst thing that is true of a tenant. The worst comes first."""

_MOST_CHANGES = 100
# Of the expected coverage. It takes no calibration images and no distinct pictures to see that.
_WORRYING_SHARE = 0.5


@dataclass(frozen=True)
class Rates:
    """The counts, rejection ratio and latency of a tenant's answers over some time."""

    accepted: int
    rejected: int
    rejection_ratio: float | None
    expected_rejection_ratio: float | None
    """Under the policies that were in force at the time."""
    latency_p50_seconds: float | None
    latency_p95_seconds: float | None


@dataclass(frozen=True)
class Moment(Rates):
    """The rates of one period, which begins at `time`."""

    time: datetime
    drift: bool


@dataclass(frozen=True)
class LabelCount:
    """How many answers with one label were accepted, and how many rejected."""

    label: str
    accepted: int
    rejected: int


@dataclass(frozen=True)
class VersionCount:
    """How many of one version's answers to a tenant were accepted, and how many rejected."""

    model: str
    version: int
    accepted: int
    rejected: int


@dataclass(frozen=True)
class PolicyChange:
    """An entry of a tenant's history, as a chart marks it."""

    time: datetime
    revision: int
    action: str
    cause: str | None
    changed: dict[str, Any]
    """The fields that differ from the revision before, with their new values."""


@dataclass(frozen=True)
class Summary:
    """A tenant's row in the overview."""

    tenant: Tenant
    health: Health
    totals: Rates
    rejection_ratios: list[float | None]
    drift: Drift
    audit: Audit


@dataclass(frozen=True)
class Details:
    """All that a tenant's own page shows."""

    summary: Summary
    series: list[Moment]
    reasons: dict[str, int]
    labels: list[LabelCount]
    changes: list[PolicyChange]
    scores: ScoreHistogram
    broken_since: datetime | None


class StatsReader:
    """Gathers tenants' statistics from their activity, drift monitors and audits."""

    def __init__(self, tenants: TenantManager, feedback: FeedbackState) -> None:
        self._tenants = tenants
        self._activity = tenants.monitors.activity
        self._feedback = feedback

    def overview(
        self, span: Span, containing: str, most: int, only: str | None
    ) -> tuple[list[Summary], int, int]:
        """Summaries, the worst first, with how many tenants match and how many are unwell."""
        tenants = self._tenants.all() if only is None else [self._tenants.get(only)]
        matching = [tenant for tenant in tenants if containing.lower() in tenant.name.lower()]
        shown = sorted(matching, key=lambda tenant: get_args(Health).index(_health(tenant)))[:most]
        now = time.time()
        periods = self._activity.read([tenant.name for tenant in shown], span, now)
        summaries = [self._summary(own, periods[own.name], span.starts(now)) for own in shown]
        return summaries, len(matching), sum(_health(tenant) != "ok" for tenant in tenants)

    def by_version(self, name: str) -> list[VersionCount]:
        """A tenant's answers of the last 30 days, by the version that gave them."""
        overall = total(self._activity.read([name], SPANS["30d"], time.time())[name].values())
        accepted, rejected = of_kind(overall, "automated"), of_kind(overall, "referred")
        counts = []
        for key in accepted.keys() | rejected.keys():
            model, number = key.split("/")
            counts.append(
                VersionCount(model, int(number), accepted.get(key, 0), rejected.get(key, 0))
            )
        return sorted(counts, key=lambda own: (own.model, own.version))

    def details(self, name: str, span: Span) -> Details:
        tenant, now = self._tenants.get(name), time.time()
        starts, periods = span.starts(now), self._activity.read([name], span, now)[name]
        overall = total(periods.values())
        accepted, rejected = of_kind(overall, "accepted"), of_kind(overall, "rejected")
        labels = [
            LabelCount(label, accepted.get(label, 0), rejected.get(label, 0))
            for label, _ in (Counter(accepted) + Counter(rejected)).most_common()
        ]
        onset = broken_since(self._feedback.label_store, tenant) if tenant.is_broken else 0
        return Details(
            self._summary(tenant, periods, starts),
            [_moment(start, periods.get(start, {})) for start in starts],
            of_kind(overall, "reason"),
            labels,
            [change for change in self._changes(name) if change.time.timestamp() >= starts[0]],
            tenant.monitor.window(tenant.plan).histogram(tenant.plan.baseline),
            datetime.fromtimestamp(onset, UTC) if onset else None,
        )

    def _summary(self, tenant: Tenant, periods: Mapping[int, Counts], starts: range) -> Summary:
        return Summary(
            tenant,
            _health(tenant),
            _rates(total(periods.values())),
            [_rates(periods[s]).rejection_ratio if s in periods else None for s in starts],
            drift_of(tenant),
            self._feedback.audit(tenant),
        )

    def _changes(self, name: str) -> Iterable[PolicyChange]:
        # A revision from an earlier release lacks the newer fields, which is no change.
        unset = {name: field.default for name, field in Policy.model_fields.items()}
        latest = self._tenants.store.history(name, _MOST_CHANGES + 1, newest_first=True)
        for before, after in pairwise(reversed(latest)):
            was = unset | before.policy
            changed = {key: value for key, value in after.policy.items() if was.get(key) != value}
            yield PolicyChange(after.created_at, after.revision, after.action, after.cause, changed)


def drift_of(tenant: Tenant) -> Drift:
    """This replica's window of a tenant's scores, with the alarm that all replicas share."""
    plan, monitor = tenant.plan, tenant.monitor
    alarm = monitor.alarms.against(plan)
    since = datetime.fromtimestamp(alarm.onset, UTC) if alarm else None
    return replace(monitor.window(plan).reading(plan.baseline), alarm=bool(alarm), since=since)


def _health(tenant: Tenant) -> Health:
    if tenant.plan.threshold is None:
        return "uncalibrated"
    recent = tenant.monitor.recent_coverage(tenant.plan)
    expected, basis = tenant.coverage
    is_idle = basis != "unknown" and not expected
    is_short = recent is not None and recent < _WORRYING_SHARE * tenant.plan.expected_coverage
    return tenant.standing.warning or ("rejecting" if is_idle or is_short else "ok")


def _rates(counts: Counts) -> Rates:
    accepted, rejected = (sum(of_kind(counts, kind).values()) for kind in ("accepted", "rejected"))
    if not (answers := accepted + rejected):
        return Rates(0, 0, None, None, None, None)
    ratios = rejected / answers, counts["sum:expected"] / answers
    return Rates(accepted, rejected, *ratios, latency(counts, 0.5), latency(counts, 0.95))


def _moment(start: int, counts: Counts) -> Moment:
    began = datetime.fromtimestamp(start, UTC)
    return Moment(**vars(_rates(counts)), time=began, drift="sum:drift" in counts)
