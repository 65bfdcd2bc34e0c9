"""The catalog: which models and versions there are, as memory has them."""

import hashlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime

from trustlora.errors import NotFound, some
from trustlora.model.folder import ModelInfo
from trustlora.settings import DEFAULT_MODEL
from trustlora.store.adapters import AdapterStore
from trustlora.store.database import Database
from trustlora.store.model_files import Listing
from trustlora.store.models import ModelRecord, ModelStore, VersionRecord

_LABEL_SET_DIGITS = 12


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Catalog:
    """Every model's record. Reads take no lock, and `follow` needs the service's state lock."""

    def __init__(self, database: Database) -> None:
        self.store = ModelStore(database)
        self._database = database
        models, ever = self.store.read()
        self.models: Mapping[str, ModelRecord] = {model.name: model for model in models}
        """By name. It is replaced and never changed."""
        self._ever = ever
        self._labels = {version.label_set: version.labels for version in ever}

    def follow(self, name: str) -> None:
        """Takes up what is stored for a model."""
        stored, ever = self.store.read(name)
        self._labels |= {version.label_set: version.labels for version in ever}
        self._ever = [version for version in self._ever if version.model != name] + ever
        others = {other: model for other, model in self.models.items() if other != name}
        self.models = others | {model.name: model for model in stored}

    def put(self, model: ModelRecord) -> None:
        """Takes up a record that was just stored, with no read that could fail."""
        self.models = {**self.models, model.name: model}

    def model(self, name: str) -> ModelRecord:
        if not (model := self.models.get(name)):
            raise NotFound(f"There is no model named {name[:80]!r}. Upload it first.")
        return model

    def version(self, name: str, number: int | None = None) -> VersionRecord:
        """One version of a model, by default the live one."""
        model = self.model(name)
        if not (version := model.versions.get(model.live if number is None else number)):
            numbers = some([str(own) for own in reversed(list(model.versions))])
            raise NotFound(f"The model {name} has no version {number}. It has: {numbers}.")
        return version

    def has(self, name: str, number: int | None) -> bool:
        return name in self.models and number in (None, *self.models[name].versions)

    def ever(self, name: str | None = None) -> list[VersionRecord]:
        """The versions of one model or of all, deleted ones too."""
        return [version for version in self._ever if name in (None, version.model)]

    def labels(self, label_set: str) -> list[str] | None:
        """The labels that a prediction's id refers to, whichever version made it."""
        return self._labels.get(label_set)

    def with_content(self, name: str, listing: Listing) -> VersionRecord | None:
        """A model's latest version with these files. One that still exists comes first."""
        content = _digest(listing)
        same = [version for version in self.ever(name) if version.content == content]
        return max(same, key=lambda own: (own.files is not None, own.number), default=None)

    def version_like(self, model: ModelInfo, name: str = DEFAULT_MODEL) -> VersionRecord:
        """A record for a folder that is not to be stored. It has the adapters that it would get."""
        return self.next_version(name, model, {}, 0)

    def next_version(
        self, name: str, model: ModelInfo, listing: Listing, size: int
    ) -> VersionRecord:
        """The record that a folder would get. No number is used twice, even after a deletion."""
        labels, earlier = model.manifest.labels, self.ever(name)
        # Earlier releases' ids hold the start of the base's digest.
        label_set = model.digest[:_LABEL_SET_DIGITS]
        if self._labels.get(label_set, labels) != labels:
            label_set = _digest(model.digest, labels)[:_LABEL_SET_DIGITS]
        return VersionRecord(
            model=name,
            number=max((version.number for version in earlier), default=0) + 1,
            created_at=datetime.now(UTC),
            content=_digest(listing),
            size=size,
            base=model.digest,
            trunk=model.trunk,
            adapter_set=self._adapter_set(name, model),
            label_set=label_set,
            labels=labels,
            backbone=model.manifest.backbone.name,
            files=listing,
        )

    def _adapter_set(self, name: str, model: ModelInfo) -> str:
        # Earlier releases, whose one model is `default`, filed uploads under the base's digest.
        own = model.digest if name == DEFAULT_MODEL else _digest(name, model.digest)
        if AdapterStore(self._database, own).active():
            return own
        kin = (version for version in reversed(self.ever(name)) if version.trunk == model.trunk)
        return next((version.adapter_set for version in kin), own)
