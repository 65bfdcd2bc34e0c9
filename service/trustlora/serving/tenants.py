"""The tenants: stored durably, served from memory."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError
from sqlalchemy import Connection

from trustlora.errors import Conflict, InvalidPolicy, NotFound, StaleRevision, describe
from trustlora.lora.adapter import Adapter
from trustlora.serving.calibrations import Calibrations
from trustlora.serving.monitors import Monitors
from trustlora.serving.plan import Plan, Planner
from trustlora.serving.policy import Policy, amend
from trustlora.store.tenants import Revision, TenantStore

DEFAULT_TENANT = "default"
_OWN_ACTIONS = ("create", "reset")
_RECALIBRATE = "recalibrate"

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
class Writer:
    """Who makes a change, and what they expect to be changing."""

    key: str | None = None
    if_match: Collection[str] | None = None
    """Revision numbers, or "*" for any."""


def _stored_policy(stored: Revision) -> Policy:
    try:
        return Policy.model_validate(stored.policy)
    except ValidationError as error:
        raise InvalidPolicy(
            f"The stored policy of the tenant {stored.tenant} cannot be read. Did a newer release "
            f"write it? {describe(error.errors())}"
        ) from None


def chosen_policies(store: TenantStore, defaults: Policy) -> dict[str, tuple[int, Policy]]:
    """Each tenant's revision and policy, less a `default` that is another model's leftover."""
    policies = {}
    for stored in store.current():
        policy = _stored_policy(stored)
        is_untouched = False
        if stored.tenant == DEFAULT_TENANT:
            actions = [r.action for r in store.history(DEFAULT_TENANT) if r.action != _RECALIBRATE]
            is_untouched = actions[-1] in _OWN_ACTIONS
        if policy == defaults or not is_untouched:
            policies[stored.tenant] = stored.revision, policy
    return policies


class Tenants:
    """Reads take no lock: a write stores first, then replaces one immutable `Tenant`."""

    def __init__(
        self,
        store: TenantStore,
        planner: Planner,
        adapters: Mapping[str, Adapter],
        calibrations: Calibrations,
        monitors: Monitors,
        limit: int,
    ) -> None:
        self.writing = threading.RLock()
        """Held for adapter changes too, so that no policy can name an adapter as it is deleted."""
        self.adapters = adapters
        self._store = store
        self._planner = planner
        self._calibrations = calibrations
        self._monitors = monitors
        self._limit = limit
        self._tenants: dict[str, Tenant] = {}
        deletions = store.deletions()
        for name, (revision, policy) in chosen_policies(store, planner.defaults).items():
            self._publish(name, revision, self._plan(name, policy), deletions.get(name, 0) + 1)
        if DEFAULT_TENANT not in self._tenants:
            action = "reset" if store.history(DEFAULT_TENANT, most=1) else "create"
            revision = store.append(DEFAULT_TENANT, planner.defaults.model_dump(), action, None)
            self._publish(DEFAULT_TENANT, revision, self._plan(DEFAULT_TENANT, planner.defaults), 1)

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

    def put(self, name: str, fields: Mapping[str, Any], writer: Writer) -> tuple[Tenant, bool]:
        """The tenant, and whether it is new."""
        defaults = self._planner.defaults
        with self.writing:
            is_new = name not in self._tenants
            self.check_revision(name, writer)
            if is_new and len(self._tenants) >= self._limit:
                raise Conflict(
                    f"There are {self._limit:,} tenants. Delete one, or raise --max-tenants."
                )
            plan = self._checked_plan(name, amend(defaults, fields, defaults))
            return self._save(name, plan, "create" if is_new else "replace", writer), is_new

    def patch(
        self, name: str, changes: Mapping[str, Any], writer: Writer, action: str = "update"
    ) -> Tenant:
        return self._change(name, lambda _: changes, action, writer)

    def set_negated(self, name: str, adapter: str, negated: bool, writer: Writer) -> Tenant:
        def changes(policy: Policy) -> dict[str, Any]:
            if adapter not in self.adapters and adapter not in policy.negate:
                raise NotFound(f"There is no adapter named {adapter}.")
            others = [other for other in policy.negate if other != adapter]
            return {"negate": [*others, adapter] if negated else others}

        return self._change(name, changes, "negate" if negated else "unnegate", writer)

    def delete(self, name: str, writer: Writer) -> None:
        with self.writing:
            self.get(name)
            self.check_revision(name, writer)
            if name == DEFAULT_TENANT:
                raise Conflict("The tenant `default` always exists. An empty PUT resets it.")
            with self._monitors.dropping(name):
                self._store.append(name, None, "delete", writer.key)
                del self._tenants[name]
            self._calibrations.forget(name)

    def recalibrated(
        self, name: str, plan: Plan, store_labels: Callable[[Connection], None], writer: Writer
    ) -> Tenant:
        """A new revision of the same policy, so that its history shows when the threshold moved."""
        assert plan.decider.audited is not None
        with self.writing:
            policy = plan.policy.model_dump()
            revision = self._store.append(name, policy, _RECALIBRATE, writer.key, store_labels)
            self._calibrations.audited[name] = plan.decider.audited
            return self._publish(name, revision, plan)

    def use_adapters(self, adapters: Mapping[str, Adapter]) -> None:
        def is_touched(tenant: Tenant) -> bool:
            in_play = {*tenant.plan.policy.coefficients, *tenant.plan.policy.negate}
            return any(adapters.get(name) is not tenant.adapters.get(name) for name in in_play)

        with self.writing:
            self.adapters = adapters
            self._replan(is_touched)
            for tenant in self.all():
                self._tenants[tenant.name] = replace(tenant, adapters=adapters)

    def follow_calibrations(self) -> None:
        with self.writing:
            if changed := self._calibrations.refresh():
                self.replan(lambda tenant: tenant.name in changed)

    def drop_calibration(self, name: str, writer: Writer) -> Tenant:
        """Back to the model's own tables."""
        with self.writing:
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
        with self.writing:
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
        self, name: str, changes: Callable[[Policy], Mapping[str, Any]], action: str, writer: Writer
    ) -> Tenant:
        with self.writing:
            policy = self.get(name).plan.policy
            self.check_revision(name, writer)
            amended = amend(policy, changes(policy), self._planner.defaults)
            return self._save(name, self._checked_plan(name, amended), action, writer)

    def check_revision(self, name: str, writer: Writer) -> None:
        if writer.if_match is None:
            return
        if not (tenant := self._tenants.get(name)):
            raise StaleRevision(f"A revision was expected, but the tenant {name} does not exist.")
        if not {"*", str(tenant.revision)}.intersection(writer.if_match):
            raise StaleRevision(
                f"The tenant {name} is now at revision {tenant.revision}. Read it again, and retry."
            )

    def _save(self, name: str, plan: Plan, action: str, writer: Writer) -> Tenant:
        current = self._tenants.get(name)
        if current and current.plan.policy == plan.policy:
            return current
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
