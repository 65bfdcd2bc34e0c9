"""Keeps each tenant's monitoring in step with its plan."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np

from trustlora.decision.decider import Decider
from trustlora.feedback.state import Auditor
from trustlora.monitoring.activity import ActivityLog, Counts
from trustlora.monitoring.baseline import Baseline
from trustlora.monitoring.drift_monitor import DriftMonitor
from trustlora.monitoring.metrics import Metrics
from trustlora.stats.gauges import TenantGauges, TenantReading
from trustlora.tenants.plan import Plan

_FLUSH_SECONDS = 2

_log = logging.getLogger(__name__)


def _compared_with(plan: Plan) -> object:
    """The window starts anew when this changes. The rule is not in it: it moves no score."""
    decider = plan.decider
    return plan.scale, decider.audited or (decider.table, decider.rule.traffic)


class TenantMonitors:
    def __init__(self, metrics: Metrics, activity: ActivityLog, audits: Auditor) -> None:
        self.activity = activity
        self.audits = audits
        self._metrics = metrics
        self._watched: dict[str, tuple[Plan, DriftMonitor]] = {}
        self._baselines: WeakKeyDictionary[Decider, Baseline] = WeakKeyDictionary()
        self._dropping = threading.Lock()
        metrics.registry.register(TenantGauges(self._readings))
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._flush, name="trustlora-activity", daemon=True)
        self._thread.start()

    def follow(self, tenant: str, plan: Plan) -> None:
        before, watch = self._watched.get(tenant, (None, None))
        if not (before and watch and _compared_with(before) == _compared_with(plan)):
            if plan.decider not in self._baselines:
                self._baselines[plan.decider] = Baseline.of(plan.decider)
            watch = DriftMonitor(self._baselines[plan.decider], plan.decider.rule.traffic)
        self._watched[tenant] = plan, watch
        self._metrics.set_tenant(
            tenant,
            plan.expected_coverage if watch.baseline.size else None,
            certified=plan.calibration == "certified",
            uncalibrated=plan.threshold is None,
        )

    @contextmanager
    def dropping(self, tenant: str) -> Iterator[None]:
        """Around the deletion of its rows. If that fails, the tenant is monitored as before."""
        with self.activity.storing:
            yield
            with self._dropping:
                del self._watched[tenant]
                self._metrics.drop_tenant(tenant)
            self.activity.forget(tenant)
            self.audits.forget(tenant)

    def watch(self, tenant: str, plan: Plan) -> DriftMonitor | None:
        """None for a plan that has been overtaken, whose scores belong in no window."""
        present, watch = self._watched.get(tenant, (None, None))
        return watch if present and _compared_with(present) == _compared_with(plan) else None

    def observe(
        self, tenant: str, watch: DriftMonitor, images: Sequence[int], scores: Sequence[float]
    ) -> None:
        was_up = watch.alarm
        percentiles = watch.observe(images, np.array(scores), time.time())
        with self._dropping:
            self._metrics.observe_percentiles(tenant, percentiles)
        if watch.alarm != was_up:
            state = "is up: its scores are lower than calibration's" if watch.alarm else "cleared"
            _log.warning("Tenant %s's drift alarm %s.", tenant, state)

    def count(self, tenant: str, decisions: Sequence[str], counts: Counts) -> None:
        # A request that outlives its tenant must bring nothing of it back.
        with self._dropping:
            if tenant in self._watched:
                self._metrics.count_predictions(tenant, decisions)
                self.activity.add(tenant, counts, time.time())

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _readings(self) -> Iterator[TenantReading]:
        for tenant, (plan, watch) in self._watched.copy().items():
            audit = self.audits.last_known(tenant, plan)
            yield TenantReading(tenant, plan.policy.max_risk, watch.reading(), audit)

    def _flush(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stop.wait(_FLUSH_SECONDS)
            try:
                self.activity.flush(time.time())
            except Exception:  # The thread must outlive a defect, or memory would grow for good.
                _log.exception("Activity could not be stored.")
