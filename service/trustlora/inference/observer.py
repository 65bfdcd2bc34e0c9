"""The observer, through which answers reach the state that all of a tenant's requests share."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from trustlora.errors import Unavailable
from trustlora.feedback.state import FeedbackState
from trustlora.inference.observations import AnsweredImage, Assessment, Observation
from trustlora.inference.shadow import ShadowRunner
from trustlora.monitoring.activity import tally
from trustlora.review.keeper import Offer, PictureKeeper
from trustlora.tenants.monitors import TenantMonitors
from trustlora.tenants.plan import is_borrowed
from trustlora.tenants.tenant import Tenant

_SECONDS_TO_STORE_AN_ALARM = 2


class Watched(NamedTuple):
    """An observation that the drift window has taken. `tenant` is its `own` but for `?alpha=`."""

    tenant: Tenant
    own: Tenant
    seen: Observation
    pictures: list[int]
    percentiles: list[float]
    """Those of the pictures that are new."""
    must_store_alarm: bool


class TrafficObserver:
    """Keeps near-copies, drift, audit draws and counts, for one request or many at a time.

    Call `watch`, then `store_alarms` if that asks for it, and then `assess`. It is for the event
    loop's thread alone.
    """

    def __init__(
        self,
        monitors: TenantMonitors,
        feedback: FeedbackState,
        shadow: ShadowRunner,
        keeper: PictureKeeper,
    ) -> None:
        self._monitors = monitors
        self._feedback = feedback
        self._shadow = shadow
        self._keeper = keeper

    def watch(self, tenant: Tenant, own: Tenant, seen: Observation) -> Watched:
        """Finds each image's picture, and raises or clears the drift alarm."""
        if not (count := len(seen.scores)):
            return Watched(tenant, own, seen, [], [], False)
        monitor, view_size = tenant.monitor, tenant.runtime.preprocessing.view_size
        thumbnails = np.frombuffer(seen.thumbnails, np.uint8).reshape(count, -1)
        pictures = monitor.pictures.identify(seen.fingerprints, thumbnails, view_size)
        percentiles = monitor.observe(tenant.plan, own.plan, pictures, np.array(seen.scores))
        if tenant is own:
            monitor.count_answers(own.plan, seen.reasons.count(None), count)
        must_store = bool(monitor.unsaved) and self._monitors.save_later(monitor)
        return Watched(tenant, own, seen, pictures, percentiles, must_store)

    async def store_alarms(self) -> None:
        """Keeps a caller from hearing of an alarm which a crash or another replica would deny.

        Where the database is slow or down, the background loop stores it later.
        """
        with suppress(Unavailable, TimeoutError):
            saving = asyncio.to_thread(self._monitors.save)
            await asyncio.wait_for(saving, _SECONDS_TO_STORE_AN_ALARM)

    def assess(self, watched: Watched, starts: Sequence[float | None]) -> Assessment:
        """Reads the standing, draws the audits, and counts the answers.

        `starts` has each request's `perf_counter` at admission, or None to leave its latency out.
        """
        tenant, own, seen, pictures, percentiles, _ = watched
        plan, standing, audits = tenant.plan, tenant.standing, []
        reasons = [reason or standing.withholds_for for reason in seen.reasons]
        for picture, reason in zip(pictures, reasons, strict=True):
            is_audited, place = self._feedback.draw_audit(
                tenant, picture, accepted=reason is None, is_own=tenant is own
            )
            audits.append(tuple(place) if is_audited else None)
        if reasons:
            now, labels = time.perf_counter(), tenant.runtime.labels
            expected = tenant.coverage[0] if is_borrowed(plan.reference) else plan.expected_coverage
            counts = tally(
                [(labels[n], reason) for n, reason in zip(seen.labels, reasons, strict=True)],
                1 - expected,
                [None if start is None else now - start for start in starts],
                f"{plan.policy.model}/{tenant.runtime.version.number}",
                drift=standing.drift,
            )
            accepted = reasons.count(None)
            decisions = accepted, len(reasons) - accepted
            self._monitors.record(tenant.monitor, *decisions, percentiles, counts)
        claims = standing.calibration, standing.warning, standing.drift, standing.withholds_for
        return Assessment(*claims, pictures, audits)

    def offer(self, tenant: Tenant, own: Tenant, images: Sequence[AnsweredImage]) -> None:
        """Passes answered images to any shadow, and rejected and audited ones to review."""
        policy = tenant.plan.policy
        if tenant is own and policy.shadow:
            self._shadow.offer(own, [i.file for i in images], [i.record for i in images])
        if policy.keep_images == "review":
            self._keeper.offer([Offer(tenant, *i) for i in images if i.reason or i.record.audit])
