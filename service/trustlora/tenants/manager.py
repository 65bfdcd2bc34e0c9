"""The tenants in memory, and the one way in which a change to them is made."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from trustlora.calibration.sets import CalibrationSet
from trustlora.decision.audited import AuditedLabels
from trustlora.decision.table import Table
from trustlora.errors import (
    Conflict,
    Forbidden,
    InvalidModel,
    InvalidPolicy,
    NotFound,
    StaleRevision,
    Unavailable,
    some,
)
from trustlora.lora.adapter import Adapter
from trustlora.registry.runtime import ModelRuntime
from trustlora.registry.versions import ModelRegistry
from trustlora.settings import DEFAULT_MODEL, DEFAULT_TENANT
from trustlora.store.tenants import Author, TenantStore
from trustlora.tenants.impact import Proposal, TablesPending, TenantImpact, WriteContext, assess
from trustlora.tenants.monitors import TenantMonitors, TrafficMonitor
from trustlora.tenants.plan import Plan, Planner
from trustlora.tenants.policy import KEPT_BY_PUT, Policy, amend
from trustlora.tenants.replication import Replication
from trustlora.tenants.stored_policies import default_action, stored_policy
from trustlora.tenants.tenant import Basis, Tenant

_Plans = dict[tuple[str, Basis], Plan]
"""Plans by their policy's JSON and their basis, so that each distinct policy is planned once."""

_log = logging.getLogger(__name__)


class TenantFeedback(Protocol):
    """What tenants need from the feedback package, which lies above this one."""

    def recalibration(self, tenant: str, base: str) -> AuditedLabels | None: ...
    def is_broken(self, tenant: str, plan: Plan, since: float) -> bool: ...
    def adopt_old_labels(self, tenant: str, plan: Plan) -> None: ...
    def set_recalibration(self, tenant: str, base: str, labels: AuditedLabels | None) -> None: ...
    def follow(self, tenant: str) -> None: ...
    def forget(self, tenant: str) -> None: ...


class TenantManager:
    """All tenants, stored durably and served from memory.

    Reads take no lock. Every write makes a `Proposal` under `writing` and passes it to `commit`,
    which stores it and then replaces each immutable `Tenant` that it affects.
    """

    def __init__(
        self,
        store: TenantStore,
        registry: ModelRegistry,
        feedback: TenantFeedback,
        monitors: TenantMonitors,
        replication: Replication,
    ) -> None:
        self.store = store
        self.registry = registry
        self.monitors = monitors
        self.state_lock = replication.state_lock
        self.writing = replication.writing
        """Held for adapter changes too, so that no policy can name an adapter as it is deleted."""
        self.other_alphas: set[tuple[CalibrationSet, str]] = set()
        """The tables that `?alpha=` has used, until retention takes note of them."""
        self._feedback = feedback
        self._planners: WeakKeyDictionary[ModelRuntime, Planner] = WeakKeyDictionary()
        self._tenants: dict[str, Tenant] = {}
        self._plans: list[Plan] | None = None
        self._is_serving = False
        plans: _Plans = {}
        for stored, first in store.current():
            tenant = self._planned(stored.tenant, stored_policy(stored), plans)
            self._publish(replace(tenant, revision=stored.revision, first_revision=first))
        if due := self._default_due():
            tenant = self._planned(DEFAULT_TENANT, due[1], plans)
            self._publish(replace(tenant, revision=0, first_revision=1))

    def start(self) -> None:
        """Stores what is due at a service's start, and begins to log tenants' trouble."""
        with self.writing():
            if due := self._default_due():
                author = Author(due[0], "It follows the defaults of the model being served.")
                self.store.append(DEFAULT_TENANT, due[1].model_dump(), author)
            self.follow(DEFAULT_TENANT)
            for tenant in self.all():
                for plan in filter(None, (tenant.plan, tenant.plan.alternative)):
                    self._feedback.adopt_old_labels(tenant.name, plan)
        self._is_serving = True
        _log_changes([(None, tenant) for tenant in self.all()])

    def __contains__(self, name: str) -> bool:
        return name in self._tenants

    def __len__(self) -> int:
        return len(self._tenants)

    def all(self) -> list[Tenant]:
        return sorted(self._tenants.copy().values(), key=lambda tenant: tenant.name)

    def get(self, name: str) -> Tenant:
        if not (tenant := self._tenants.get(name)):
            raise NotFound(f"There is no tenant named {name[:80]!r}. Create it first.")
        return tenant

    def plans(self) -> list[Plan]:
        """The distinct plans in use."""
        with self.state_lock if self._plans is None else nullcontext():
            if (plans := self._plans) is None:
                plans = self._plans = [*{id(t.plan): t.plan for t in self.all()}.values()]
            return plans

    def planner(self, runtime: ModelRuntime) -> Planner:
        if not (planner := self._planners.get(runtime)):
            planner = self._planners.setdefault(runtime, Planner(runtime.model, runtime.paths))
        return planner

    def amended(
        self,
        tenant: Tenant | None,
        changes: Mapping[str, Any],
        *,
        is_admin: bool,
        afresh: bool = False,
    ) -> Policy:
        """A tenant's policy with changes, or `afresh` its model's defaults with them.

        It raises `VersionPending` if that policy names a version which is not loaded yet.
        """

        def on(runtime: ModelRuntime) -> Policy:
            start = defaults = self.planner(runtime).defaults
            if tenant and afresh:
                kept = {field: getattr(tenant.plan.policy, field) for field in KEPT_BY_PUT}
                start = defaults.model_copy(update=kept)
            return amend(tenant.plan.policy if tenant and not afresh else start, changes, defaults)

        present = tenant.runtime if tenant else self.registry.folder
        policy = on(present)
        if tenant and policy.model != tenant.plan.policy.model and not is_admin:
            raise Forbidden("Only the admin key changes a tenant's model.")
        if tenant and not tenant.load_error and _versions(policy) == _versions(tenant.plan.policy):
            return policy
        try:
            self.registry.catalog.version(policy.model, policy.shadow)
            return on(self.registry.require(policy.model, policy.version))
        except NotFound as error:
            raise InvalidPolicy(str(error)) from None

    def check_revision(self, name: str, writer: WriteContext) -> None:
        if writer.if_match is None:
            return
        if not (tenant := self._tenants.get(name)):
            raise StaleRevision(f"A revision was expected, but the tenant {name} does not exist.")
        if not {"*", str(tenant.revision)}.intersection(writer.if_match):
            raise StaleRevision(
                f"The tenant {name} is now at revision {tenant.revision}. Read it again, and retry."
            )

    def propose(
        self,
        name: str,
        policy: Policy,
        *,
        basis: Basis | None = None,
        monitor: TrafficMonitor | None = None,
    ) -> Tenant:
        """A tenant as it would be with this policy, and perhaps another basis or monitor."""
        return self._planned(name, policy, {}, basis=basis, monitor=monitor)

    def propose_checked(self, name: str, policy: Policy, writer: WriteContext) -> Tenant:
        """As `propose`, but it raises for a policy that cannot be kept, so that its asker hears."""
        tenant = self.propose(name, policy)
        if writer.must_certify and tenant.plan.awaits_table:  # A borrowed table must not judge it.
            raise TablesPending(f"tenant {name}", [tenant.plan])
        self.planner(tenant.runtime).check(tenant.plan)
        return tenant

    def propose_adapters(
        self, adapters: Mapping[ModelRuntime, Mapping[str, Adapter]]
    ) -> dict[str, Tenant]:
        """The tenants that these adapter versions would affect, as they would then be."""
        plans: _Plans = {}
        return {
            name: self._planned(name, tenant.plan.policy, plans, tenant.runtime, adapters=own)
            for name, tenant in self._tenants.items()
            if (own := adapters.get(tenant.runtime)) is not None
            and not (tenant.load_error or tenant.plan.is_made_of(own))
        }

    def propose_live(self, runtime: ModelRuntime) -> dict[str, Tenant]:
        """The tenants that follow a model's live version, as they would be on this one."""
        plans: _Plans = {}
        return {
            name: self._planned(name, policy, plans, runtime)
            for name, tenant in self._tenants.items()
            if (policy := tenant.plan.policy).model == runtime.version.model and not policy.version
        }

    def with_changes(
        self, tenant: Tenant, changes: Mapping[str, Any], *, checked: bool, is_admin: bool = False
    ) -> Tenant:
        """A tenant under an amended policy, for one request. Nothing is stored."""
        policy = self.amended(tenant, changes, is_admin=is_admin)
        runtime, basis = tenant.runtime, tenant.basis
        if tenant.load_error or _versions(policy) != _versions(tenant.plan.policy):
            runtime = self.registry.runtime(policy.model, policy.version)
            basis = self._basis(tenant.name, runtime)
        plan = self.planner(runtime).plan(policy, runtime.adapters.active, *basis)
        if checked:
            self.planner(runtime).check(plan)
        if plan.is_exact:
            self.other_alphas.update((plan.source, name) for name in plan.table_names)
        is_broken = self._is_broken(tenant.monitor, plan)
        return replace(
            tenant, runtime=runtime, plan=plan, basis=basis, is_broken=is_broken, load_error=None
        )

    def commit(self, proposal: Proposal, writer: WriteContext) -> list[TenantImpact]:
        """Works out a proposal's impact, and unless it is a dry run, makes it and records it."""
        impact = assess(proposal, self._tenants, must_certify=writer.must_certify)
        if writer.dry_run:
            return impact
        author, after = Author(proposal.action, proposal.cause, writer.key), dict(proposal.after)
        deleted = next((name for name, tenant in after.items() if tenant is None), None)
        with self._dropping(deleted) if deleted else nullcontext(), self.store.transaction():
            proposal.store()
            if proposal.is_revision:
                after[impact[0].tenant] = self._store_revision(proposal, author, impact[0])
            else:
                revisions = ((own.tenant, self._tenants[own.tenant].revision) for own in impact)
                records = (own.as_json() for own in impact)
                self.store.add_event(author, dict(zip(revisions, records, strict=True)))
        proposal.apply()
        self._publish(*filter(None, after.values()))
        return impact

    def forget_basis(self, name: str) -> None:
        """Forgets a tenant's own images and its recalibration, once they have left the database."""
        base = self._tenants[name].runtime.model.digest
        for runtime in self.registry.runtimes():
            if runtime.model.digest == base:
                runtime.calibrations.forget(name)
        self._feedback.set_recalibration(name, base, None)

    def follow(self, name: str) -> None:
        """Takes up what is stored for a tenant, and the labels that it has been given."""
        stored, first = next(iter(self.store.current(name)), (None, 0))
        present = self._tenants.get(name)
        if present and present.first_revision != first:
            with self._dropping(name):
                present = None
        if not stored:
            return
        policy = stored_policy(stored)
        if not self.registry.catalog.has(policy.model, policy.version):
            self.registry.catalog.follow(policy.model)  # It is newer than the changes in hand.
        runtime, error = self._runtime_for(policy)
        for each in self.registry.runtimes():
            each.calibrations.follow(name)
        self._feedback.follow(name)
        monitor, basis = self.monitors.follow(name), self._basis(name, runtime)
        known = present and (present.revision, present.basis, present.load_error)
        is_same = known == (stored.revision, basis, error)
        plan = present.plan if present and is_same else self.propose(name, policy).plan
        is_broken = self._feedback.is_broken(name, plan, monitor.alarms.ended_at)
        facts = name, stored.revision, first, runtime
        self._publish(Tenant(*facts, plan, basis, monitor, is_broken, error))

    def follow_adapter(self, name: str) -> None:
        """Takes up an adapter's stored version, and plans anew the tenants that use it."""
        for runtime in self.registry.runtimes():
            runtime.adapters.follow(name)
        active = {runtime: runtime.adapters.active for runtime in self.registry.runtimes()}
        self._publish(*self.propose_adapters(active).values())

    def follow_model(self, model: str) -> None:
        """Plans anew the tenants that a model's live version has left behind, or that had none."""
        if not (record := self.registry.catalog.models.get(model)):
            return
        plans: _Plans = {}
        after = [
            self._planned(tenant.name, policy, plans)
            for tenant in self._tenants.values()
            if (policy := tenant.plan.policy).model == model
            and tenant.serving_version != (policy.version or record.live)
        ]
        for runtime in {tenant.runtime for tenant in after if not tenant.load_error}:
            runtime.load().exception()  # So that it is warm before it takes traffic.
        self._publish(*after)

    def follow_table(self, source: CalibrationSet, mix: str, made: Table | None = None) -> None:
        """Plans anew the tenants of a mix whose table has come or gone. Their revisions stay.

        A table that was `made` here is stored under the lock, so that the follower cannot take it
        up first. The replica that was first to store it records in their histories what it did.
        """

        def proposal() -> Proposal:
            plans: _Plans = {}
            after = {
                tenant.name: self._planned(tenant.name, tenant.plan.policy, plans, tenant.runtime)
                for tenant in self._tenants.values()
                if tenant.plan.source is source and mix in tenant.plan.table_names
                if not tenant.load_error
            }
            kind = "table in int8" if made and made.int8 else "exact table"
            return Proposal("table", f"The {kind} of its mix was made.", after, f"mix {mix}")

        self._release_tables()
        with self.state_lock:
            if made and source.add(made):
                with suppress(Unavailable), self.writing():
                    self.commit(proposal(), WriteContext())
                    return
            self._publish(*filter(None, proposal().after.values()))

    def follow_stored_tables(self, images: str) -> None:
        """Takes up the tables that another replica has made from these images."""
        for runtime in self.registry.runtimes():
            if source := runtime.calibrations.on_images(images):
                for mix in source.follow():
                    self.follow_table(source, mix)

    def _planned(
        self,
        name: str,
        policy: Policy,
        plans: _Plans,
        runtime: ModelRuntime | None = None,
        *,
        adapters: Mapping[str, Adapter] | None = None,
        basis: Basis | None = None,
        monitor: TrafficMonitor | None = None,
    ) -> Tenant:
        runtime, error = (runtime, None) if runtime else self._runtime_for(policy)
        basis, monitor = basis or self._basis(name, runtime), monitor or self.monitors.of(name)
        if (key := (policy.model_dump_json(), basis)) not in plans:
            adapters = runtime.adapters.active if adapters is None else adapters
            plans[key] = self.planner(runtime).plan(policy, adapters, *basis, error)
        present, plan = self._tenants.get(name), plans[key]
        revisions = (present.revision, present.first_revision) if present else (0, 0)
        is_broken = self._is_broken(monitor, plan)
        return Tenant(name, *revisions, runtime, plan, basis, monitor, is_broken, error)

    def _runtime_for(self, policy: Policy) -> tuple[ModelRuntime, str | None]:
        """A policy's version. If that cannot be loaded, it is another, with the reason."""
        try:
            return self.registry.runtime(policy.model, policy.version), None
        except (InvalidModel, NotFound) as error:  # Other models' tenants must still be served.
            return self.registry.folder, str(error)

    def _basis(self, name: str, runtime: ModelRuntime) -> Basis:
        labels = self._feedback.recalibration(name, runtime.model.digest)
        return runtime.calibrations.of(name), labels

    def _default_due(self) -> tuple[str, Policy] | None:
        """The action and the policy, if `default` must take the defaults of `--model`.

        A promotion never changes a policy, so while one stands, a start does not either.
        """
        defaults = self.planner(self.registry.folder).defaults
        action = default_action(self.store, defaults)
        model = self.registry.catalog.models.get(DEFAULT_MODEL)
        is_kept = action == "reset" and model and model.is_promoted
        return (action, defaults) if action and not is_kept else None

    def _release_tables(self) -> None:
        for planner in self._planners.copy().values():
            planner.release_tables()

    def _is_broken(self, monitor: TrafficMonitor, plan: Plan) -> bool:
        try:
            return self._feedback.is_broken(monitor.tenant, plan, monitor.alarms.ended_at)
        except Unavailable:
            # What is known of its present plan is the best guess, unless a recalibration hides it.
            present = self._tenants.get(monitor.tenant)
            if present is None:
                raise
            return present.is_broken or bool(present.plan.decider.audited)

    def _store_revision(
        self, proposal: Proposal, author: Author, impact: TenantImpact
    ) -> Tenant | None:
        name = impact.tenant
        present, tenant = self._tenants.get(name), proposal.after[name]
        if present and tenant and self.store.current(name)[0][0].revision != present.revision:
            raise Conflict(f"This replica cannot read {name}'s last change. Its log says why.")
        policy = tenant.plan.policy.model_dump() if tenant else None
        revision = self.store.append(name, policy, author, impact.as_json())
        first = present.first_revision if present else revision
        return tenant and replace(tenant, revision=revision, first_revision=first)

    @contextmanager
    def _dropping(self, name: str) -> Iterator[None]:
        with self.monitors.dropping(name):
            yield
            del self._tenants[name]
        self._plans = None
        for runtime in self.registry.runtimes():
            runtime.calibrations.forget(name)
        self._feedback.forget(name)

    def _publish(self, *tenants: Tenant) -> None:
        pairs = [(self._tenants.get(tenant.name), tenant) for tenant in tenants]
        for before, tenant in pairs:
            self.monitors.register(tenant.monitor)
            self._tenants[tenant.name] = tenant
            if not before or before.plan is not tenant.plan:
                self._plans = None
        if any(before and before.basis != tenant.basis for before, tenant in pairs):
            self._release_tables()
        if self._is_serving:
            _log_changes(pairs)


def _versions(policy: Policy) -> tuple[str, int | None, int | None]:
    return policy.model, policy.version, policy.shadow


def _lacks_its_path(tenant: Tenant) -> bool:
    return bool(tenant.plan.path_caveat) and not tenant.plan.awaits_table


def _log_changes(pairs: list[tuple[Tenant | None, Tenant]]) -> None:
    """Logs a line for each kind of trouble that has begun, however many tenants have it."""
    troubles: dict[str, Callable[[Tenant], object]] = {
        "Audited labels show max_risk broken for": lambda tenant: tenant.is_broken,
        "Every answer is rejected for": lambda tenant: tenant.plan.threshold is None,
        "Answers take another path than the certificate's for": _lacks_its_path,
        "There is no longer a certificate for": lambda t: t.plan.calibration != "certified",
        "A recalibration is no longer in force for": lambda t: not t.plan.decider.audited,
    }
    for text, has_it in troubles.items():
        is_a_loss = "no longer" in text
        begun = [
            after
            for before, after in pairs
            if has_it(after) and (not has_it(before) if before else not is_a_loss)
        ]
        if begun:
            first, why = begun[0], ""
            if first.plan.threshold is None or has_it is _lacks_its_path:
                whose = f" For {first.name}:" if len(begun) > 1 else ""
                why = f"{whose} {first.plan.why_not_certified}"
            _log.warning("%s %s.%s", text, some([tenant.name for tenant in begun]), why)
