"""Adapter versions: upload, hot swap, rollback and deletion."""

from dataclasses import dataclass
from datetime import UTC, datetime

from trustlora.errors import Conflict, InvalidAdapter, InvalidModel, NotFound
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.lora.peft_files import parse_adapter, serialise_adapter
from trustlora.model.folder import Model
from trustlora.registry.runtime import Predictor
from trustlora.store.adapters import AdapterStore, Version
from trustlora.tenants.manager import TenantManager

_MODELS_OWN_VERSION = 1


@dataclass(frozen=True)
class AdapterInfo:
    name: str
    version: int
    digest: str
    layers: int
    rank: int
    """The largest of its layers'."""
    used_by: list[str]
    versions: list[Version]


def active_adapters(model: Model, store: AdapterStore) -> dict[str, Adapter]:
    uploads = {name: _load(model, store, name, v) for name, v in store.active().items()}
    return {**model.adapters, **uploads}


def _load(model: Model, store: AdapterStore, name: str, version: int) -> Adapter:
    if name in model.adapters and version == _MODELS_OWN_VERSION:
        return model.adapters[name]
    try:
        return parse_adapter(*store.files(name, version), model.layers)
    except InvalidAdapter as error:
        raise InvalidModel(f"The stored adapter {name} v{version} is damaged. {error}") from error


class Adapters:
    def __init__(
        self, model: Model, store: AdapterStore, tenants: TenantManager, predictor: Predictor
    ) -> None:
        self._model = model
        self._store = store
        self._tenants = tenants
        self._predictor = predictor

    def all(self) -> list[AdapterInfo]:
        with self._tenants.state_lock:
            return [self.get(name) for name in sorted(self._tenants.adapters)]

    def get(self, name: str) -> AdapterInfo:
        with self._tenants.state_lock:
            if not (adapter := self._tenants.adapters.get(name)):
                raise NotFound(f"There is no adapter named {name}.")
            versions = self._store.versions(name)
            if own := self._model.adapters.get(name):
                versions.insert(0, Version(_MODELS_OWN_VERSION, own.digest, None, None))
            users = [
                tenant.name
                for tenant in self._tenants.all()
                if name in tenant.plan.policy.adapters_named
                or tenant.plan.policy.coefficients.get(name)
            ]
            version = self._store.active().get(name, _MODELS_OWN_VERSION)
            rank = max(factors.rank for factors in adapter.factors.values())
            layers = len(adapter.factors)
            return AdapterInfo(name, version, adapter.digest, layers, rank, users, versions)

    def upload(self, name: str, config: bytes, weights: bytes) -> tuple[AdapterInfo, bool]:
        """The adapter, and whether its name is new."""
        adapter = parse_adapter(config, weights, self._model.layers)
        alone = Mix.of(self._model.digest, {name: adapter}, {name: 1})
        if not self._predictor.runs_finitely(alone):
            raise InvalidAdapter(
                "The adapter's values are so large that the outputs are non-finite."
            )
        # Written anew, so that it carries layer names that outlast a transformers upgrade.
        files = serialise_adapter(adapter, self._model.layers, self._model.manifest.backbone.name)
        with self._tenants.writing():
            number, previous = 1, None
            if name in self._tenants.adapters:
                current = self.get(name)
                if current.digest == adapter.digest:
                    return current, False  # A retried upload must not become the rollback's target.
                number, previous = current.versions[-1].version + 1, current.version
            version = Version(number, adapter.digest, previous, datetime.now(UTC))
            self._store.add(name, version, *files)
            return self._swap_in(name, adapter), previous is None

    def roll_back(self, name: str) -> AdapterInfo:
        with self._tenants.writing():
            current = self.get(name)
            previous = next(v.previous for v in current.versions if v.version == current.version)
            if previous is None:
                raise Conflict(f"The adapter {name} is at its first version.")
            adapter = _load(self._model, self._store, name, previous)
            self._store.activate(name, previous)
            return self._swap_in(name, adapter)

    def delete(self, name: str) -> None:
        with self._tenants.writing():
            users = self.get(name).used_by
            if name in self._model.adapters:
                raise Conflict(f"{name} is part of the model. Roll it back, or give it weight 0.")
            if users:
                raise Conflict(
                    f"The adapter {name} is in use. Remove it from the policy of: "
                    f"{', '.join(users[:10])}{', ...' * (len(users) > 10)}"
                )
            self._store.delete(name)
            kept = {other: a for other, a in self._tenants.adapters.items() if other != name}
            self._tenants.use_adapters(kept)

    def follow(self, name: str) -> None:
        """Takes up the stored version, if that is news."""
        present = self._tenants.adapters
        adapter = self._model.adapters.get(name)
        if number := self._store.active().get(name):
            digest = next((v.digest for v in self._store.versions(name) if v.version == number), "")
            if name in present and present[name].digest == digest:
                return
            adapter = _load(self._model, self._store, name, number)
        if adapter is not present.get(name):
            others = {other: own for other, own in present.items() if other != name}
            self._tenants.use_adapters(others | ({name: adapter} if adapter else {}))

    def _swap_in(self, name: str, adapter: Adapter) -> AdapterInfo:
        self._tenants.use_adapters({**self._tenants.adapters, name: adapter})
        return self.get(name)
