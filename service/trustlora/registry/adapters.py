"""The adapters of one version of a model: the model folder's own, and every uploaded version."""

from collections.abc import Mapping
from datetime import UTC, datetime

from trustlora.errors import InvalidAdapter, InvalidModel
from trustlora.lora.adapter import Adapter
from trustlora.lora.peft_files import parse_adapter, serialise_adapter
from trustlora.model.folder import ModelInfo
from trustlora.store.adapters import AdapterStore, Version
from trustlora.store.database import Database

_MODELS_OWN_VERSION = 1


class AdapterRegistry:
    """The active version of each adapter, in memory and in the database.

    A writer must hold the service's write lock, and plan the tenants anew afterwards.
    """

    def __init__(self, model: ModelInfo, database: Database, adapter_set: str) -> None:
        self._model = model
        self.store = AdapterStore(database, adapter_set)
        uploads = {name: self.load(name, version) for name, version in self.store.active().items()}
        self.active: Mapping[str, Adapter] = {**model.adapters, **uploads}
        """By name. It is replaced and never changed, so a holder sees one moment's versions."""

    def versions(self, name: str) -> tuple[Version, list[Version]]:
        """An adapter's active version, and all of them from the oldest on."""
        versions = self.store.versions(name)
        if own := self._model.adapters.get(name):
            # An upload had this number if the version that it was sent to had no such adapter.
            later = (version for version in versions if version.version != _MODELS_OWN_VERSION)
            versions = [Version(_MODELS_OWN_VERSION, own.digest, None, None), *later]
        number = self.store.active().get(name, _MODELS_OWN_VERSION)
        return next(version for version in versions if version.version == number), versions

    def next_version(self, name: str, adapter: Adapter) -> Version:
        """The version that an upload would be."""
        if name not in self.active:
            return Version(1, adapter.digest, None, datetime.now(UTC))
        current, versions = self.versions(name)
        return Version(versions[-1].version + 1, adapter.digest, current.version, datetime.now(UTC))

    def store_upload(self, name: str, version: Version, adapter: Adapter) -> None:
        # Written anew, so that it carries layer names that outlast a transformers upgrade.
        files = serialise_adapter(adapter, self._model.layers, self._model.manifest.backbone.name)
        self.store.add(name, version, *files)

    def follow(self, name: str) -> None:
        """Takes up the stored version, which another replica may have changed."""
        if not (number := self.store.active().get(name)):
            return self.activate(name, self.of_the_folder(name))
        digest = next((v.digest for v in self.store.versions(name) if v.version == number), "")
        if name not in self.active or self.active[name].digest != digest:
            self.activate(name, self.load(name, number))

    def activate(self, name: str, adapter: Adapter | None) -> None:
        self.active = self.with_one(name, adapter)

    def of_the_folder(self, name: str) -> Adapter | None:
        return self._model.adapters.get(name)

    def with_one(self, name: str, adapter: Adapter | None) -> dict[str, Adapter]:
        """The active adapters, with one replaced, added, or for None removed."""
        others = {other: own for other, own in self.active.items() if other != name}
        return others | ({name: adapter} if adapter else {})

    def load(self, name: str, version: int) -> Adapter:
        if name in self._model.adapters and version == _MODELS_OWN_VERSION:
            return self._model.adapters[name]
        try:
            return parse_adapter(*self.store.files(name, version), self._model.layers)
        except InvalidAdapter as error:
            message = f"The stored adapter {name} v{version} is damaged. {error}"
            raise InvalidModel(message) from error
