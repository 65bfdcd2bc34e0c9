"""The tenants: stored durably, served from memory."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection

from trustlora.calibration.sets import CalibrationSets
from trustlora.errors import Conflict, NotFound, StaleRevision
from trustlora.lora.adapter import Adapter
from trustlora.store.tenants import Revision, TenantStore
from trustlora.tenants.monitors import TenantMonitors
from trustlora.tenants.plan import Plan, Planner
from trustlora.tenants.policy import Policy, amend
from trustlora.tenants.replication import Replication
from trustlora.tenants.stored_policies import (
    DEFAULT_TENANT,
    RECALIBRATE,
    ensure_default,
    stored_policy,
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tenant:
    name: str
    revision: int
    plan: Plan
    adapters: Mapping[str, Adapter]
    """The adapter versions behind `plan`."""
    first_revision: int
    """Lower ones were an earlier tenant's, of the same name."""


@dataclass(frozen=True)
class WriteContext:
    """Who makes a change, and what they expect to be changing."""

    key: str | None = None
    if_match: Collection[str] | None = None
    """Revision numbers, or "*" for any."""
    may_create: bool = True


class TenantManager:
    """Reads take no lock: a write stores first, then replaces one immutable `Tenant`."""

    def __init__(
        self,
        store: TenantStore,
        planner: Planner,
        adapters: Mapping[str, Adapter],
        calibrations: CalibrationSets,
        monitors: TenantMonitors,
        replication: Replication,
        limit: int,
    ) -> None:
        self.state_lock = replication.state_lock
        self.writing = replication.writing
        """Held for adapter changes too, so that no policy can name an adapter as it is deleted."""
        self.adapters = adapters
        self._store = store
        self._planner = planner
        self._calibrations = calibrations
        self._monitors = monitors
        self._limit = limit
        self._tenants: dict[str, Tenant] = {}
        with self.writing():
            ensure_default(store, planner.defaults)
        for stored, first in store.current():
            plan = self._plan(stored.tenant, stored_policy(stored))
            self._publish(stored.tenant, stored.revision, plan, first)

    def all(self) -> list[Tenant]:
        return sorted(self._tenants.copy().values(), key=lambda tenant: tenant.name)

    def get(self, name: str) -> Tenant:
        if not (tenant := self._tenants.get(name)):
            raise NotFound(f"There is no tenant named {name[:80]!r}. Create it first.")
        return tenant

    def history(self, name: str, most: int | None = None) -> list[Revision]:
        return self._store.history(self.get(name).name, most)

    def plan_at(self, tenant: Tenant, alpha: float) -> Plan:
        return self.plan_with(tenant, {"alpha": alpha}, checked=tenant.plan.threshold is not None)

    def plan_with(self, tenant: Tenant, changes: Mapping[str, Any], *, checked: bool) -> Plan:
        """What `patch` would give it. Nothing is stored."""
        policy = amend(tenant.plan.policy, changes, self._planner.defaults)
        plan = self._planner.checked_plan if checked else self._planner.plan
        audited = self._calibrations.audited.get(tenant.name)
        return plan(policy, tenant.adapters, tenant.plan.source, audited)

    def put(
        self, name: str, fields: Mapping[str, Any], writer: WriteContext
    ) -> tuple[Tenant, bool]:
        """The tenant, and whether it is new."""
        defaults = self._planner.defaults
        with self.writing():
            is_new = name not in self._tenants
            if not writer.may_create:
                self.get(name)
            self.check_revision(name, writer)
            if is_new and len(self._tenants) >= self._limit:
                raise Conflict(
                    f"There are {self._limit:,} tenants. Delete one, or raise --max-tenants."
                )
            plan = self._checked_plan(name, amend(defaults, fields, defaults))
            return self._save(name, plan, "create" if is_new else "replace", writer), is_new

    def patch(
        self, name: str, changes: Mapping[str, Any], writer: WriteContext, action: str = "update"
    ) -> Tenant:
        return self._change(name, lambda _: changes, action, writer)

    def set_negated(self, name: str, adapter: str, negated: bool, writer: WriteContext) -> Tenant:
        def changes(policy: Policy) -> dict[str, Any]:
            if adapter not in self.adapters and adapter not in policy.negate:
                raise NotFound(f"There is no adapter named {adapter}.")
            others = [other for other in policy.negate if other != adapter]
            return {"negate": [*others, adapter] if negated else others}

        return self._change(name, changes, "negate" if negated else "unnegate", writer)

    def delete(self, name: str, writer: WriteContext) -> None:
        with self.writing():
            self.get(name)
            self.check_revision(name, writer)
            if name == DEFAULT_TENANT:
                raise Conflict("The tenant `default` always exists. An empty PUT resets it.")
            with self._monitors.dropping(name):
                self._store.append(name, None, "delete", writer.key)
                del self._tenants[name]
            self._calibrations.forget(name)

    def recalibrated(
        self,
        name: str,
        plan: Plan,
        store_labels: Callable[[Connection], None],
        writer: WriteContext,
    ) -> Tenant:
        """A new revision of the same policy, so that its history shows when the threshold moved."""
        assert plan.decider.audited is not None
        with self.writing():
            policy = plan.policy.model_dump()
            revision = self._store.append(name, policy, RECALIBRATE, writer.key, store_labels)
            self._calibrations.audited[name] = plan.decider.audited
            return self._publish(name, revision, plan)

    def use_adapters(self, adapters: Mapping[str, Adapter]) -> None:
        def is_touched(tenant: Tenant) -> bool:
            in_play = {*tenant.plan.policy.coefficients, *tenant.plan.policy.negate}
            return any(adapters.get(name) is not tenant.adapters.get(name) for name in in_play)

        with self.state_lock:
            self.adapters = adapters
            self._replan(is_touched)
            for tenant in self.all():
                self._tenants[tenant.name] = replace(tenant, adapters=adapters)

    def follow(self, name: str) -> None:
        """Takes up what is stored for it, if that is news."""
        stored, first = next(iter(self._store.current(name)), (None, None))
        present = self._tenants.get(name)
        if present and present.first_revision != first:
            with self._monitors.dropping(name):
                del self._tenants[name]
            self._calibrations.forget(name)
            present = None
        if not stored:
            return
        policy, is_recalibrated = stored_policy(stored), self._calibrations.follow(name)
        if is_recalibrated or not present or present.revision != stored.revision:
            self._publish(name, stored.revision, self._plan(name, policy), first)
        if is_recalibrated:
            self._planner.release_tables()

    def follow_tables(self, images: str) -> None:
        if new := self._calibrations.follow_tables(images):
            self.replan(lambda tenant: tenant.plan.mix.id in new)

    def drop_calibration(self, name: str, writer: WriteContext) -> Tenant:
        """Back to the model's own tables."""
        with self.writing():
            self.get(name)
            self.check_revision(name, writer)
            self._calibrations.take_from(name)
            self.replan(lambda tenant: tenant.name == name)
            return self.get(name)

    def replan(self, is_affected: Callable[[Tenant], bool]) -> None:
        """After tables have come or gone. Revisions stay."""
        self._planner.release_tables()
        self._replan(is_affected)

    def _replan(self, is_affected: Callable[[Tenant], bool]) -> None:
        with self.state_lock:
            for tenant in filter(is_affected, self.all()):
                plan = self._plan(tenant.name, tenant.plan.policy)
                if tenant.plan.calibration == "certified" != plan.calibration:
                    _log.warning("Tenant %s is no longer certified.", tenant.name)
                self._publish(tenant.name, tenant.revision, plan)

    def _plan(self, name: str, policy: Policy) -> Plan:
        own = self._calibrations
        return self._planner.plan(policy, self.adapters, own.of(name), own.audited.get(name))

    def _checked_plan(self, name: str, policy: Policy) -> Plan:
        own = self._calibrations
        return self._planner.checked_plan(
            policy, self.adapters, own.of(name), own.audited.get(name)
        )

    def _change(
        self,
        name: str,
        changes: Callable[[Policy], Mapping[str, Any]],
        action: str,
        writer: WriteContext,
    ) -> Tenant:
        with self.writing():
            policy = self.get(name).plan.policy
            self.check_revision(name, writer)
            amended = amend(policy, changes(policy), self._planner.defaults)
            return self._save(name, self._checked_plan(name, amended), action, writer)

    def check_revision(self, name: str, writer: WriteContext) -> None:
        if writer.if_match is None:
            return
        if not (tenant := self._tenants.get(name)):
            raise StaleRevision(f"A revision was expected, but the tenant {name} does not exist.")
        if not {"*", str(tenant.revision)}.intersection(writer.if_match):
            raise StaleRevision(
                f"The tenant {name} is now at revision {tenant.revision}. Read it again, and retry."
            )

    def _save(self, name: str, plan: Plan, action: str, writer: WriteContext) -> Tenant:
        current = self._tenants.get(name)
        if current and current.plan.policy == plan.policy:
            return current
        if current and self._store.history(name, most=1)[0].revision != current.revision:
            raise Conflict(f"This replica cannot read {name}'s last change. Its log says why.")
        revision = self._store.append(name, plan.policy.model_dump(), action, writer.key)
        return self._publish(name, revision, plan)

    def _publish(self, name: str, revision: int, plan: Plan, first: int | None = None) -> Tenant:
        if plan.threshold is None:
            _log.warning("Tenant %s rejects everything: %s", name, plan.why_nothing_is_accepted)
        if before := self._tenants.get(name):
            first = before.first_revision
            if before.plan.decider.audited and not plan.decider.audited:
                _log.warning("Tenant %s has left its recalibration, and is on its table.", name)
        self._monitors.follow(name, plan)
        self._tenants[name] = Tenant(name, revision, plan, self.adapters, first or revision)
        return self._tenants[name]
