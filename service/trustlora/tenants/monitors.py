"""Each tenant's drift monitor, metrics and activity counts, kept in step with its plan."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from trustlora.decision.arrays import Floats
from trustlora.decision.decider import Decider
from trustlora.monitoring.activity import ActivityLog, Counts
from trustlora.monitoring.baseline import Baseline
from trustlora.monitoring.drift_monitor import DriftMonitor
from trustlora.monitoring.metrics import Metrics
from trustlora.tenants.plan import Plan

_log = logging.getLogger(__name__)


def _compared_with(plan: Plan) -> object:
    """What a plan's scores are compared with. The rule is not in it, since it moves no score."""
    decider = plan.decider
    return plan.scale, decider.audited or (decider.table, decider.rule.traffic)


class TenantMonitors:
    """Where the pipeline reports each tenant's answers, and where its drift alarm is read."""

    def __init__(self, metrics: Metrics, activity: ActivityLog) -> None:
        self.activity = activity
        self._metrics = metrics
        self._monitors: dict[str, tuple[Plan, DriftMonitor]] = {}
        self._baselines: WeakKeyDictionary[Decider, Baseline] = WeakKeyDictionary()
        self._dropping = threading.Lock()

    def follow(self, tenant: str, plan: Plan) -> None:
        """Takes up a tenant's new plan. Its monitor starts anew if scores change scale."""
        before, monitor = self._monitors.get(tenant, (None, None))
        if not (before and monitor and _compared_with(before) == _compared_with(plan)):
            if plan.decider not in self._baselines:
                self._baselines[plan.decider] = Baseline.of(plan.decider)
            monitor = DriftMonitor(self._baselines[plan.decider], plan.decider.rule.traffic)
        self._monitors[tenant] = plan, monitor
        self._metrics.set_tenant(
            tenant,
            plan.expected_coverage if monitor.baseline.size else None,
            certified=plan.calibration == "certified",
            uncalibrated=plan.threshold is None,
        )

    @contextmanager
    def dropping(self, tenant: str) -> Iterator[None]:
        """Forgets a tenant once the body has deleted its rows, unless that fails."""
        with self.activity.storing:
            yield
            with self._dropping:
                del self._monitors[tenant]
                self._metrics.drop_tenant(tenant)
            self.activity.forget(tenant)

    def drift_monitor(self, tenant: str, plan: Plan) -> DriftMonitor | None:
        """The tenant's monitor, or None for an overtaken plan, whose scores belong in none."""
        present, monitor = self._monitors.get(tenant, (None, None))
        return monitor if present and _compared_with(present) == _compared_with(plan) else None

    def observe(
        self, tenant: str, monitor: DriftMonitor, images: Sequence[int], scores: Floats
    ) -> None:
        was_up = monitor.alarm
        percentiles = monitor.observe(images, scores, time.time())
        with self._dropping:
            self._metrics.observe_percentiles(tenant, percentiles)
        if monitor.alarm != was_up:
            state = "is up: its scores are lower than calibration's" if monitor.alarm else "cleared"
            _log.warning("Tenant %s's drift alarm %s.", tenant, state)

    def count(self, tenant: str, decisions: Sequence[str], counts: Counts) -> None:
        # A request that outlives its tenant must bring nothing of it back.
        with self._dropping:
            if tenant in self._monitors:
                self._metrics.count_predictions(tenant, decisions)
                self.activity.add(tenant, counts, time.time())
