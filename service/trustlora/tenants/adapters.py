"""Changes to adapters, as tenants feel them: upload, hot swap, rollback and deletion."""

from dataclasses import dataclass

from trustlora.errors import Conflict, InvalidAdapter, NotFound, some
from trustlora.lora.mix import Mix
from trustlora.lora.peft_files import parse_adapter
from trustlora.store.adapters import Version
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
    versions: list[Version]


class AdapterManager:
    """Changes the adapter registry under the write lock, and plans the affected tenants anew."""

    def __init__(self, tenants: TenantManager) -> None:
        self._tenants = tenants
        self._runtime = tenants.runtime
        self._registry = tenants.runtime.adapters

    def all(self) -> list[AdapterInfo]:
        with self._tenants.state_lock:
            return [self.get(name) for name in sorted(self._registry.active)]

    def get(self, name: str) -> AdapterInfo:
        with self._tenants.state_lock:
            if not (adapter := self._registry.active.get(name)):
                raise NotFound(f"There is no adapter named {name}.")
            active, versions = self._registry.versions(name)
            users = [
                tenant.name
                for tenant in self._tenants.all()
                if name in tenant.plan.policy.adapters_named
                or tenant.plan.policy.coefficients.get(name)
            ]
            rank = max(factors.rank for factors in adapter.factors.values())
            layers = len(adapter.factors)
            return AdapterInfo(name, active.version, adapter.digest, layers, rank, users, versions)

    def upload(self, name: str, config: bytes, weights: bytes) -> tuple[AdapterInfo, bool]:
        """Checks and stores PEFT's two files. Returns the adapter, and whether its name is new."""
        model = self._runtime.model
        adapter = parse_adapter(config, weights, model.layers)
        if not self._runtime.runs_finitely(Mix.of(model.digest, {name: adapter}, {name: 1})):
            raise InvalidAdapter(
                "The adapter's values are so large that the outputs are non-finite."
            )
        with self._tenants.writing():
            is_new = name not in self._registry.active
            self._registry.add(name, adapter)
            self._tenants.follow_adapters()
            return self.get(name), is_new

    def roll_back(self, name: str) -> AdapterInfo:
        with self._tenants.writing():
            self._registry.roll_back(self.get(name).name)
            self._tenants.follow_adapters()
            return self.get(name)

    def delete(self, name: str) -> None:
        with self._tenants.writing():
            users = self.get(name).used_by
            if name in self._runtime.model.adapters:
                raise Conflict(f"{name} is part of the model. Roll it back, or give it weight 0.")
            if users:
                raise Conflict(
                    f"The adapter {name} is in use. Remove it from the policy of: {some(users)}"
                )
            self._registry.delete(name)
            self._tenants.follow_adapters()

    def follow(self, name: str) -> None:
        self._registry.follow(name)
        self._tenants.follow_adapters()
