"""Watches each tenant's traffic, and keeps its drift alarms in the database."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, reduce

import numpy as np

from trustlora.decision.arrays import Floats
from trustlora.decision.trust import TrustReference
from trustlora.monitoring.activity import ActivityLog, Counts
from trustlora.monitoring.drift_monitor import DriftMonitor
from trustlora.monitoring.metrics import Metrics
from trustlora.monitoring.near_copies import RecentPictures
from trustlora.store.alarms import AlarmStore
from trustlora.tenants.plan import TABLES, Plan
from trustlora.tenants.standing import Alarms, DriftAlarm

# The tenant's own reference, and room for those that `?alpha=` reaches.
_MOST_WINDOWS = 3
_FEWEST_ANSWERS = 20
_FADING = 0.98
_EMPTY_WINDOW = DriftMonitor()

_log = logging.getLogger(__name__)


class TrafficMonitor:
    """What one replica has seen of one tenant's traffic, and the alarms that all replicas share.

    It outlasts the tenant's plans. A change to the alarms holds here at once, and waits in
    `unsaved` until it is stored.
    """

    def __init__(self, tenant: str, stored: Alarms) -> None:
        self.tenant = tenant
        self.alarms = stored
        self.unsaved: list[Callable[[Alarms], Alarms]] = []
        self.is_stuck = False
        self._windows: dict[str, DriftMonitor] = {}
        """By reference, the oldest first."""
        self._answers = "", 0, 0
        """The promise that last answered, with how many answers passed it, of how many."""
        self._recent = 0.0, 0.0
        """The same two counts, in which each answer weighs less as later ones come."""
        self._lock = threading.Lock()

    @cached_property
    def pictures(self) -> RecentPictures:
        return RecentPictures()

    def window(self, plan: Plan) -> DriftMonitor:
        """The latest scores beside a plan's reference. It is empty until some are observed."""
        return self._windows.get(plan.reference, _EMPTY_WINDOW)

    def observe(
        self, plan: Plan, own: Plan, pictures: Sequence[int], scores: Floats
    ) -> list[float]:
        """Adds scores under `plan`, which is the tenant's `own` but for `?alpha=`.

        It raises or clears the alarm, and returns the percentiles of the pictures that are new.
        """
        now, window = time.time(), self._windows.get(plan.reference)
        if window and window.alarm and self._is_outdated(window, plan):
            window = self._windows[plan.reference] = DriftMonitor()
        elif window is None:
            if len(self._windows) >= _MOST_WINDOWS:
                del self._windows[
                    next(r for r in self._windows if r not in (own.reference, TABLES))
                ]
            window = self._windows[plan.reference] = DriftMonitor()
        self.is_stuck, was_up = self.pictures.is_stuck, window.alarm
        percentiles = window.observe(plan.baseline, pictures, scores, now)
        held = self.alarms.against(plan)
        if window.alarm and not held:
            alarm = DriftAlarm(plan.reference, window.onset, now)
            self._change(lambda alarms: alarms.raised(alarm, plan))
            _log.warning("Tenant %s's drift alarm is up: its scores are too low.", self.tenant)
        elif held and not window.alarm and (was_up or window.is_normal_since(held.raised_at)):
            middle = float(np.median(window.times()))
            self._change(lambda alarms: alarms.cleared(plan, middle, now))
            _log.warning("Tenant %s's drift alarm cleared.", self.tenant)
        return percentiles

    def observe_trust(
        self, plan: Plan, pictures: list[int], scores: list[float], reference: TrustReference | None
    ) -> None:
        if window := self._windows.get(plan.reference):
            window.observe_trust(plan.baseline, pictures, scores, reference)

    def count_answers(self, plan: Plan, passed: int, total: int) -> None:
        promise, before, of = self._answers
        is_same = promise == plan.promise
        self._answers = plan.promise, is_same * before + passed, is_same * of + total
        weight = is_same * _FADING**total
        self._recent = weight * self._recent[0] + passed, weight * self._recent[1] + total

    def recent_coverage(self, plan: Plan) -> float | None:
        """As `observed_coverage`, over about the last 50 answers."""
        passed, total = self._recent
        return None if self.observed_coverage(plan) is None else passed / total

    def observed_coverage(self, plan: Plan) -> float | None:
        """The share of this plan's answers that passed its threshold, if there were enough."""
        promise, passed, total = self._answers
        return passed / total if promise == plan.promise and total >= _FEWEST_ANSWERS else None

    def take_stored(self, stored: Alarms, saved: int = 0) -> None:
        """Takes up the stored alarms, which include the first `saved` of the changes made here."""
        with self._lock:
            del self.unsaved[:saved]
            self.alarms = reduce(lambda alarms, change: change(alarms), self.unsaved, stored)

    def _is_outdated(self, window: DriftMonitor, plan: Plan) -> bool:
        """Whether another replica has cleared the alarm on traffic newer than all of a window's."""
        return not self.alarms.against(plan) and window.times().max() < self.alarms.normal_at

    def _change(self, change: Callable[[Alarms], Alarms]) -> None:
        with self._lock:
            self.unsaved.append(change)
            self.alarms = change(self.alarms)


class TenantMonitors:
    """Every tenant's `TrafficMonitor`, with the metrics and the activity counts of its answers."""

    def __init__(
        self,
        store: AlarmStore,
        activity: ActivityLog,
        metrics: Metrics,
        writing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.activity = activity
        self.store = store
        self._metrics = metrics
        self._writing = writing
        self._at_start = store.read()
        self._monitors: dict[str, TrafficMonitor] = {}
        self._unsaved: set[TrafficMonitor] = set()
        self._dropping = threading.Lock()

    def of(self, tenant: str) -> TrafficMonitor:
        """A tenant's monitor, or a new one that counts only once it is `register`ed."""
        if monitor := self._monitors.get(tenant):
            return monitor
        stored = self._at_start.get(tenant)
        return TrafficMonitor(tenant, Alarms.from_json(stored) if stored else Alarms())

    def register(self, monitor: TrafficMonitor) -> None:
        if monitor.tenant not in self._monitors:
            self._at_start.pop(monitor.tenant, None)
            self._metrics.add_tenant(monitor.tenant)
        self._monitors[monitor.tenant] = monitor

    def follow(self, tenant: str) -> TrafficMonitor:
        """The tenant's monitor with its stored alarms. It is a new one if a person ended those."""
        monitor, stored = self.of(tenant), self._read(tenant)
        if stored.ended_at != monitor.alarms.ended_at:
            return TrafficMonitor(tenant, stored)
        monitor.take_stored(stored)
        return monitor

    def record(
        self,
        monitor: TrafficMonitor,
        accepted: int,
        rejected: int,
        percentiles: Sequence[float],
        counts: Counts,
    ) -> None:
        """Counts answers, unless they have outlived their tenant."""
        with self._dropping:
            if monitor.tenant in self._monitors:
                self._metrics.count_predictions(monitor.tenant, accepted, rejected, percentiles)
                self.activity.add(monitor.tenant, counts, time.time())

    def save_later(self, monitor: TrafficMonitor) -> bool:
        """Has `save` store a monitor's changes. False if it was to do so already."""
        is_new = monitor not in self._unsaved
        self._unsaved.add(monitor)
        return is_new

    def save(self) -> None:
        """Stores the changes to alarms that were made here, and waits for the other replicas."""
        if not self._unsaved:
            return
        with self._writing():
            for monitor in self._unsaved.copy():
                if self._monitors.get(monitor.tenant) is monitor:
                    changes, stored = monitor.unsaved.copy(), self._read(monitor.tenant)
                    stored = reduce(lambda alarms, change: change(alarms), changes, stored)
                    self.store.write(monitor.tenant, stored.as_json())
                    monitor.take_stored(stored, len(changes))
                self._unsaved.discard(monitor)
                if monitor.unsaved and self._monitors.get(monitor.tenant) is monitor:
                    self._unsaved.add(monitor)

    @contextmanager
    def dropping(self, tenant: str) -> Iterator[None]:
        """Forgets a tenant once the body has deleted its rows, unless that fails."""
        with self.activity.storing:
            yield
            with self._dropping:
                del self._monitors[tenant]
                self._metrics.drop_tenant(tenant)
            self.activity.forget(tenant)

    def _read(self, tenant: str) -> Alarms:
        stored = self.store.read(tenant).get(tenant)
        return Alarms.from_json(stored) if stored else Alarms()
