"""The tenants, and every change to them."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from sqlalchemy import Connection

from trustlora.calibration.sets import CalibrationSet
from trustlora.decision.audited import AuditedLabels
from trustlora.errors import Conflict, NotFound, StaleRevision
from trustlora.lora.adapter import Adapter
from trustlora.registry.runtime import ModelRuntime
from trustlora.settings import DEFAULT_TENANT
from trustlora.store.tenants import Revision, TenantStore
from trustlora.tenants.monitors import TenantMonitors
from trustlora.tenants.plan import Plan, Planner
from trustlora.tenants.policy import Policy, amend
from trustlora.tenants.replication import Replication
from trustlora.tenants.stored_policies import RECALIBRATE, default_action, stored_policy

Basis = tuple[CalibrationSet, AuditedLabels | None]
"""What sets a tenant's thresholds: its calibration set, and any labels of a recalibration."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tenant:
    """A tenant at one moment. It never changes, so a request that holds one is whole."""

    name: str
    revision: int
    runtime: ModelRuntime
    plan: Plan
    adapters: Mapping[str, Adapter]
    """The adapter versions behind `plan`."""
    basis: Basis
    first_revision: int
    """Lower ones were an earlier tenant's, of the same name."""


@dataclass(frozen=True)
class WriteContext:
    """Who makes a change, and what they expect to be changing."""

    key: str | None = None
    if_match: Collection[str] | None = None
    """Revision numbers, or "*" for any."""
    may_create: bool = True


class TenantFeedback(Protocol):
    """What planning needs from the feedback package, which lies above this one."""

    recalibrations: dict[str, AuditedLabels]

    def follow(self, tenant: str) -> None: ...
    def forget(self, tenant: str) -> None: ...


class TenantManager:
    """All tenants, stored durably and served from memory.

    Reads take no lock: a write stores first, and then replaces one immutable `Tenant`.
    """

    def __init__(
        self,
        store: TenantStore,
        runtime: ModelRuntime,
        feedback: TenantFeedback,
        monitors: TenantMonitors,
        replication: Replication,
        limit: int,
    ) -> None:
        self.runtime = runtime
        self.planner = Planner(runtime.model)
        self.monitors = monitors
        self.state_lock = replication.state_lock
        self.writing = replication.writing
        """Held for adapter changes too, so that no policy can name an adapter as it is deleted."""
        self._store = store
        self._feedback = feedback
        self._calibrations = runtime.calibrations
        self._limit = limit
        self._tenants: dict[str, Tenant] = {}
        self._is_serving = False
        for stored, first in store.current():
            plan = self._plan(stored.tenant, stored_policy(stored))
            self._publish(stored.tenant, stored.revision, plan, first)
        if default_action(store, self.planner.defaults):
            self._publish(DEFAULT_TENANT, 0, self._plan(DEFAULT_TENANT, self.planner.defaults), 1)

    def start(self) -> None:
        """Stores `default`'s policy if that is due, and begins to log tenants' trouble."""
        with self.writing():
            if action := default_action(self._store, self.planner.defaults):
                self._store.append(DEFAULT_TENANT, self.planner.defaults.model_dump(), action, None)
            self.follow(DEFAULT_TENANT)
        self._is_serving = True
        for tenant in self.all():
            _warn_of_change(None, tenant)

    def __contains__(self, name: str) -> bool:
        return name in self._tenants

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
        """The plan that `patch` would give a tenant. Nothing is stored."""
        policy = amend(tenant.plan.policy, changes, self.planner.defaults)
        audited = self._feedback.recalibrations.get(tenant.name)
        plan = self.planner.plan(policy, tenant.adapters, tenant.plan.source, audited)
        return self.planner.check(plan) if checked else plan

    def put(
        self, name: str, fields: Mapping[str, Any], writer: WriteContext
    ) -> tuple[Tenant, bool]:
        """Creates a tenant or replaces its policy. Returns it, and whether it is new."""
        defaults = self.planner.defaults
        with self.writing():
            is_new = name not in self._tenants
            if not writer.may_create:
                self.get(name)
            self.check_revision(name, writer)
            if is_new and len(self._tenants) >= self._limit:
                raise Conflict(
                    f"There are {self._limit:,} tenants. Delete one, or raise --max-tenants."
                )
            plan = self.planner.check(self._plan(name, amend(defaults, fields, defaults)))
            return self._save(name, plan, "create" if is_new else "replace", writer), is_new

    def patch(
        self, name: str, changes: Mapping[str, Any], writer: WriteContext, action: str = "update"
    ) -> Tenant:
        return self._change(name, lambda _: changes, action, writer)

    def set_negated(self, name: str, adapter: str, negated: bool, writer: WriteContext) -> Tenant:
        def changes(policy: Policy) -> dict[str, Any]:
            if adapter not in self.runtime.adapters.active and adapter not in policy.negate:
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
            with self._dropping(name):
                self._store.append(name, None, "delete", writer.key)

    def recalibrated(
        self,
        name: str,
        plan: Plan,
        store_labels: Callable[[Connection], None],
        writer: WriteContext,
    ) -> Tenant:
        """Stores a recalibration as a new revision, so that the history shows when it was."""
        assert plan.decider.audited is not None
        with self.writing():
            policy = plan.policy.model_dump()
            revision = self._store.append(name, policy, RECALIBRATE, writer.key, store_labels)
            self._feedback.recalibrations[name] = plan.decider.audited
            return self._publish(name, revision, plan)

    def drop_calibration(self, name: str, writer: WriteContext) -> Tenant:
        """Puts a tenant back on the model's tables, from its own images or a recalibration."""
        with self.writing():
            self.get(name)
            self.check_revision(name, writer)
            self._calibrations.store.take_from_tenant(name)
            self.follow(name)
            return self.get(name)

    def follow(self, name: str) -> None:
        """Takes up what is stored for a tenant, if that is news."""
        stored, first = next(iter(self._store.current(name)), (None, None))
        present = self._tenants.get(name)
        if present and present.first_revision != first:
            with self._dropping(name):
                present = None
        if not stored:
            return
        policy = stored_policy(stored)
        self._calibrations.follow(name)
        self._feedback.follow(name)
        basis = self._basis(name)
        if not present or (present.revision, *present.basis) != (stored.revision, *basis):
            self._publish(name, stored.revision, self._plan(name, policy), first)
        if present and present.basis != basis:
            self.planner.release_tables()

    def follow_adapters(self) -> None:
        """Plans anew the tenants that use an adapter whose active version has changed."""
        adapters = self.runtime.adapters.active

        def is_touched(tenant: Tenant) -> bool:
            in_play = {*tenant.plan.policy.coefficients, *tenant.plan.policy.negate}
            return any(adapters.get(name) is not tenant.adapters.get(name) for name in in_play)

        with self.state_lock:
            self._replan(is_touched)
            for tenant in self.all():
                self._tenants[tenant.name] = replace(tenant, adapters=adapters)

    def follow_table(self, source: CalibrationSet, mix: str) -> None:
        """Plans anew the tenants of a mix whose table has come. Their revisions stay."""
        self.planner.release_tables()
        self._replan(lambda tenant: tenant.plan.source is source and tenant.plan.mix.id == mix)

    def follow_stored_tables(self, images: str) -> None:
        """Takes up the tables that another replica has made from these images."""
        if source := self._calibrations.on_images(images):
            for mix in source.follow():
                self.follow_table(source, mix)

    @contextmanager
    def _dropping(self, name: str) -> Iterator[None]:
        with self.monitors.dropping(name):
            yield
            del self._tenants[name]
        self._calibrations.forget(name)
        self._feedback.forget(name)

    def _replan(self, is_affected: Callable[[Tenant], bool]) -> None:
        with self.state_lock:
            for tenant in filter(is_affected, self.all()):
                plan = self._plan(tenant.name, tenant.plan.policy)
                if tenant.plan.calibration == "certified" != plan.calibration:
                    _log.warning("Tenant %s is no longer certified.", tenant.name)
                self._publish(tenant.name, tenant.revision, plan)

    def _plan(self, name: str, policy: Policy) -> Plan:
        return self.planner.plan(policy, self.runtime.adapters.active, *self._basis(name))

    def _basis(self, name: str) -> Basis:
        return self._calibrations.of(name), self._feedback.recalibrations.get(name)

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
            amended = amend(policy, changes(policy), self.planner.defaults)
            return self._save(name, self.planner.check(self._plan(name, amended)), action, writer)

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
        before, adapters = self._tenants.get(name), self.runtime.adapters.active
        first = before.first_revision if before else first or revision
        tenant = Tenant(name, revision, self.runtime, plan, adapters, self._basis(name), first)
        if self._is_serving:
            _warn_of_change(before, tenant)
        self.monitors.follow(name, plan)
        self._tenants[name] = tenant
        return tenant


def _warn_of_change(before: Tenant | None, after: Tenant) -> None:
    plan = after.plan
    if plan.threshold is None:
        _log.warning("Tenant %s rejects everything: %s", after.name, plan.why_nothing_is_accepted)
    if before and before.plan.decider.audited and not plan.decider.audited:
        _log.warning("Tenant %s has left its recalibration, and is on its table.", after.name)
