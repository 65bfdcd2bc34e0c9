"""The changes that callers make to one tenant."""

import json
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from trustlora.calibration.sets import CalibrationSet
from trustlora.errors import Conflict, NotFound
from trustlora.settings import DEFAULT_TENANT
from trustlora.tenants.impact import Proposal, TenantImpact, WriteContext, assess
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.monitors import TrafficMonitor
from trustlora.tenants.policy import Policy
from trustlora.tenants.standing import Alarms
from trustlora.tenants.tenant import Tenant


class Edited(NamedTuple):
    """A tenant after a change, or as a dry run would have left it, and the change's impact."""

    tenant: Tenant
    impact: list[TenantImpact]


class TenantEditor:
    """Turns each edit of a tenant into a proposal, and commits it."""

    def __init__(self, tenants: TenantManager, limit: int) -> None:
        self._tenants = tenants
        self._limit = limit

    def put(self, name: str, fields: Mapping[str, Any], writer: WriteContext) -> Edited:
        """Creates a tenant, or replaces its policy."""
        with self._tenants.writing():
            if name in self._tenants or not writer.is_admin:
                tenant = self._present(name, writer)
                policy = self._tenants.amended(
                    tenant, fields, is_admin=writer.is_admin, afresh=True
                )
                return self._set_policy(name, policy, "replace", writer)
            self._tenants.check_revision(name, writer)
            if len(self._tenants) >= self._limit:
                raise Conflict(
                    f"There are {self._limit:,} tenants. Delete one, or raise --max-tenants."
                )
            policy = self._tenants.amended(None, fields, is_admin=True)
            return self._set_policy(name, policy, "create", writer)

    def patch(
        self, name: str, changes: Mapping[str, Any], writer: WriteContext, action: str = "update"
    ) -> Edited:
        with self._tenants.writing():
            tenant = self._present(name, writer)
            policy = self._tenants.amended(tenant, changes, is_admin=writer.is_admin)
            return self._set_policy(name, policy, action, writer)

    def set_negated(self, name: str, adapter: str, negated: bool, writer: WriteContext) -> Edited:
        with self._tenants.writing():
            tenant = self._present(name, writer)
            present = tenant.plan.policy.negate
            if adapter not in tenant.runtime.adapters.active and adapter not in present:
                raise NotFound(f"There is no adapter named {adapter}.")
            negate = [other for other in present if other != adapter] + [adapter] * negated
            return self.patch(name, {"negate": negate}, writer, "negate" if negated else "unnegate")

    def delete(self, name: str, writer: WriteContext) -> list[TenantImpact]:
        with self._tenants.writing():
            self._present(name, writer)
            if name == DEFAULT_TENANT:
                raise Conflict("The tenant `default` always exists. An empty PUT resets it.")
            proposal = Proposal("delete", "It was deleted.", {name: None}, f"tenant {name}", True)
            return self._tenants.commit(proposal, writer)

    def give_calibration(
        self, name: str, own: CalibrationSet, store: Callable[[], None], writer: WriteContext
    ) -> Edited:
        """Gives a tenant tables of its own images, in the place of any others or of its labels.

        This is for a command. A service follows what `store` writes, as with any other replica.
        """
        with self._tenants.writing():
            policy = self._present(name, writer).plan.policy
            after = self._tenants.propose(name, policy, basis=(own, None))
            cause = "It was calibrated on images of its own."
            return self._commit("calibrate", cause, after, writer, store=store)

    def drop_calibration(self, name: str, writer: WriteContext) -> Edited:
        """Puts a tenant back on the model's tables, from its own images or a recalibration."""
        with self._tenants.writing():
            tenant = self._present(name, writer)
            tenant.check_loaded()
            sets = tenant.runtime.calibrations
            after = self._tenants.propose(name, tenant.plan.policy, basis=(sets.of_model, None))
            if after.basis == tenant.basis:
                return self._unchanged(tenant, writer)
            return self._commit(
                *("drop_calibration", "It went back to the model's tables.", after, writer),
                store=lambda: sets.store.take_from_tenant(name),
                apply=lambda: self._tenants.forget_basis(name),
            )

    def end_alarms(self, name: str, writer: WriteContext) -> Edited:
        """Sets aside the evidence so far, in scores and in labels, on a person's word."""
        with self._tenants.writing():
            tenant = self._present(name, writer)
            if not (tenant.is_broken or tenant.standing.drift):
                return self._unchanged(tenant, writer)
            monitor = TrafficMonitor(name, Alarms(ended_at=time.time()))
            after = self._tenants.propose(name, tenant.plan.policy, monitor=monitor)
            cause = f"A person ended its alarms, while the warning was {tenant.standing.warning}."
            return self._commit(
                *("end_alarm", cause, after, writer),
                store=lambda: self._tenants.monitors.store.write(name, monitor.alarms.as_json()),
            )

    def _present(self, name: str, writer: WriteContext) -> Tenant:
        tenant = self._tenants.get(name)
        self._tenants.check_revision(name, writer)
        return tenant

    def _set_policy(self, name: str, policy: Policy, action: str, writer: WriteContext) -> Edited:
        after = self._tenants.propose_checked(name, policy, writer)
        if name not in self._tenants:
            return self._commit(action, "It was created.", after, writer, is_revision=True)
        tenant = self._tenants.get(name)
        if tenant.plan.policy == policy:
            return self._unchanged(tenant, writer)
        old, new = tenant.plan.policy.model_dump(), policy.model_dump()
        changed = (
            f"{field} from {_shown(old[field])} to {_shown(new[field])}"
            for field in new
            if old[field] != new[field]
        )
        cause = f"Its policy changed: {', '.join(changed)}."
        return self._commit(action, cause, after, writer, is_revision=True)

    def _commit(
        self, action: str, cause: str, after: Tenant, writer: WriteContext, **more: Any
    ) -> Edited:
        proposal = Proposal(action, cause, {after.name: after}, f"tenant {after.name}", **more)
        impact = self._tenants.commit(proposal, writer)
        return Edited(after if writer.dry_run else self._tenants.get(after.name), impact)

    def _unchanged(self, tenant: Tenant, writer: WriteContext) -> Edited:
        """The outcome of a write that changes nothing, and so leaves no entry in the history."""
        same = {tenant.name: tenant}
        proposal = Proposal("", "", same, f"tenant {tenant.name}")
        return Edited(tenant, assess(proposal, same, must_certify=writer.must_certify))


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)[:200]
