"""Changes to adapters, as tenants feel them: upload, hot swap, rollback and deletion."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trustlora.errors import Conflict, InvalidAdapter, NotFound, some
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.lora.peft_files import parse_adapter
from trustlora.registry.adapters import AdapterRegistry
from trustlora.registry.runtime import ModelRuntime
from trustlora.store.adapters import Version
from trustlora.tenants.impact import Proposal, TenantImpact, WriteContext
from trustlora.tenants.manager import TenantManager


@dataclass(frozen=True)
class AdapterInfo:
    """An adapter's active version, its other versions, and the tenants that use it."""

    name: str
    version: int
    digest: str
    layers: int
    rank: int
    """The largest of its layers'."""
    used_by: list[str]
    tenants: int
    """How many use it. In a page of adapters, `used_by` names only the first hundred."""
    versions: list[Version]


Changed = tuple[AdapterInfo, list[TenantImpact]]
"""An adapter after a change, or as a dry run would have left it, and the change's impact."""


class AdapterManager:
    """The adapters of one version of a model. It turns each change to one into a proposal.

    The model's other versions on the same backbone and task delta share the uploads, so their
    tenants are affected too.
    """

    def __init__(self, tenants: TenantManager, runtime: ModelRuntime) -> None:
        self._tenants = tenants
        self._version = runtime.version

    @property
    def _runtime(self) -> ModelRuntime:
        """Looked up at each use, since an idle version may be closed between two."""
        return self._tenants.registry.runtime(self._version.model, self._version.number)

    @property
    def _registry(self) -> AdapterRegistry:
        return self._runtime.adapters

    def names(self) -> list[str]:
        return sorted(self._registry.active)

    def get(self, name: str) -> AdapterInfo:
        with self._tenants.state_lock:
            if not (adapter := self._registry.active.get(name)):
                raise NotFound(f"There is no adapter named {name}.")
            active, versions = self._registry.versions(name)
            return self._describe(name, adapter, active.version, versions)

    def check_upload(self, name: str, config: bytes, weights: bytes) -> Adapter:
        """The adapter in PEFT's two files, if it fits the model and runs."""
        model = self._runtime.model
        adapter = parse_adapter(config, weights, model.layers)
        alone = Mix.of(model.digest, {name: adapter}, {name: 1})
        if not self._runtime.load().result().runs_finitely(alone):
            raise InvalidAdapter(
                "The adapter's values are so large that the outputs are non-finite."
            )
        return adapter

    def upload(self, name: str, adapter: Adapter, writer: WriteContext) -> tuple[Changed, bool]:
        """Makes an adapter the name's next version. It also returns whether the name is new."""
        with self._tenants.writing():
            present = self._registry.active.get(name)
            if present and present.digest == adapter.digest:
                return (self.get(name), []), False  # A retry must not become the rollback's target.
            version = self._registry.next_version(name, adapter)
            earlier = self._registry.versions(name)[1] if present else []
            info = self._describe(name, adapter, version.version, [*earlier, version])
            cause = f"The adapter {name} went from version {version.previous} to {version.version}."
            cause = cause if present else f"The adapter {name} was uploaded."
            store = partial(self._registry.store_upload, name, version, adapter)
            impact = self._commit("swap", cause, name, lambda _: adapter, store, writer)
            return (info, impact), not present

    def roll_back(self, name: str, writer: WriteContext) -> Changed:
        with self._tenants.writing():
            present = self.get(name)
            if (number := self._registry.versions(name)[0].previous) is None:
                raise Conflict(f"The adapter {name} is at its first version.")
            adapter = self._registry.load(name, number)
            cause = f"The adapter {name} went back from version {present.version} to {number}."
            store = partial(self._registry.store.activate, name, number)
            impact = self._commit(
                "rollback", cause, name, lambda own: own.load(name, number), store, writer
            )
            return self._describe(name, adapter, number, present.versions), impact

    def delete(self, name: str, writer: WriteContext) -> list[TenantImpact]:
        with self._tenants.writing():
            users = self.get(name).used_by
            if name in self._runtime.model.adapters:
                raise Conflict(f"{name} is part of the model. Roll it back, or give it weight 0.")
            if users:
                raise Conflict(
                    f"The adapter {name} is in use. Remove it from the policy of: {some(users)}"
                )
            cause, store = f"The adapter {name} was deleted.", self._registry.store.delete
            return self._commit(
                "delete_adapter",
                cause,
                name,
                lambda own: own.of_the_folder(name),
                partial(store, name),
                writer,
            )

    def _commit(
        self,
        action: str,
        cause: str,
        name: str,
        adapter_in: Callable[[AdapterRegistry], Adapter | None],
        store: Callable[[], None],
        writer: WriteContext,
    ) -> list[TenantImpact]:
        new = {runtime: adapter_in(runtime.adapters) for runtime in self._sharing()}
        after = self._tenants.propose_adapters(
            {runtime: runtime.adapters.with_one(name, own) for runtime, own in new.items()}
        )

        def apply() -> None:
            for runtime, own in new.items():
                runtime.adapters.activate(name, own)

        proposal = Proposal(action, cause, after, f"adapter {name}", store=store, apply=apply)
        return self._tenants.commit(proposal, writer)

    def _sharing(self) -> set[ModelRuntime]:
        runtimes = self._tenants.registry.runtimes()
        return {own for own in runtimes if own.version.adapter_set == self._version.adapter_set}

    def _describe(
        self, name: str, adapter: Adapter, version: int, versions: list[Version]
    ) -> AdapterInfo:
        sharing = self._sharing()
        users = [
            t.name for t in self._tenants.all() if t.runtime in sharing and name in t.plan.adapters
        ]
        rank = max(factors.rank for factors in adapter.factors.values())
        layers = len(adapter.factors)
        return AdapterInfo(name, version, adapter.digest, layers, rank, users, len(users), versions)
