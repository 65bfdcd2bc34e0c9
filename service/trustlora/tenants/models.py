"""Changes to models, as tenants feel them: upload, promotion, rollback and deletion."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Literal

from trustlora.errors import Conflict, some
from trustlora.settings import DEFAULT_MODEL, Settings
from trustlora.store.model_files import size_of
from trustlora.store.models import ModelEvent, ModelRecord, VersionRecord
from trustlora.tenants.impact import (
    NotCertified,
    Proposal,
    TenantImpact,
    WriteContext,
    assess,
    await_tables,
    find_hurt,
)
from trustlora.tenants.manager import TenantManager

_RETRY_SECONDS = 15


@dataclass(frozen=True)
class Uploaded:
    """The outcome of an upload: its version, and the model's live one."""

    version: VersionRecord
    live: int
    same_as: int | None
    """An earlier version with the very same files."""


@dataclass(frozen=True)
class Switched:
    """The outcome of a promotion or a rollback, or what a dry run would have made it."""

    live: int
    previous: int
    impact: list[TenantImpact]
    hurt: list[str]
    """The tenants that lose their certificate by it, or come to reject everything."""


class ModelManager:
    """Stores uploads, and turns each change of a live version into a proposal for its tenants."""

    def __init__(self, tenants: TenantManager, settings: Settings) -> None:
        self._tenants = tenants
        self._registry = tenants.registry
        self._catalog = tenants.registry.catalog
        self._settings = settings
        self._retried_at = time.monotonic()

    def upload(
        self, name: str, archive: IO[bytes], writer: WriteContext, improved: str | None = None
    ) -> Uploaded:
        """Checks a zip and makes it a model's next version. Only a model's first goes live.

        `improved` says how a job made it, for the history.
        """
        self._check_room(name)
        registry, most_bytes = self._registry, self._settings.max_model_bytes
        with registry.loader.unpacked(archive, most_bytes) as upload, ExitStack() as unless_kept:
            unless_kept.callback(upload.loaded.close)
            size = size_of(upload.files)
            if not writer.dry_run:
                registry.files.write(upload.files, upload.listing)
            with self._tenants.writing():
                self._check_room(name)
                same = self._catalog.with_content(name, upload.listing)
                version = self._catalog.next_version(name, upload.loaded.info, upload.listing, size)
                model = self._catalog.models.get(name) or ModelRecord(name, version.number)
                if not writer.dry_run:
                    event = ModelEvent("upload", version.number, "It was uploaded.", writer.key)
                    if improved:
                        self._catalog.model(name)  # It may have been deleted during the job.
                        event = replace(event, action="improve", cause=improved)
                    registry.store_version(version, upload.files, model, event)
                    self._catalog.follow(name)
                    unless_kept.pop_all()
                    registry.add(version, upload.loaded)
        return Uploaded(version, model.live, same.number if same and same.files else None)

    def promote(self, name: str, number: int, writer: WriteContext, *, force: bool) -> Switched:
        """Makes a version live. Without `force` it waits for tables, and may hurt no tenant."""
        with self._tenants.writing():
            after = self._catalog.model(name).with_live(number, is_promoted=True)
            return self._switch("promote", after, writer, force=force)

    def roll_back(self, name: str, writer: WriteContext) -> Switched:
        """Makes the version before live again. It is the way out, so by itself it has no gate."""
        with self._tenants.writing():
            if not (after := self._catalog.model(name).rolled_back()):
                raise Conflict(f"No other version of {name} has been live. Promote one instead.")
            return self._switch("rollback", after, writer, force=False)

    def delete(self, name: str, writer: WriteContext) -> list[TenantImpact]:
        with self._tenants.writing():
            self._catalog.model(name)
            if name == DEFAULT_MODEL:
                raise Conflict(
                    "The model `default` always exists. Its old versions can be deleted."
                )
            if users := [t.name for t in self._tenants.all() if t.plan.policy.model == name]:
                raise Conflict(f"The model {name} is in use. Change the policy of: {some(users)}")
            if not writer.dry_run:
                adapter_sets = {version.adapter_set for version in self._catalog.ever(name)}
                self._catalog.store.delete(name, adapter_sets)
                self._registry.files.sweep()
        return []

    def delete_version(self, name: str, number: int, writer: WriteContext) -> list[TenantImpact]:
        with self._tenants.writing():
            version, model = self._catalog.version(name, number), self._catalog.model(name)
            if number == model.live:
                raise Conflict(f"The {version} is live. Promote another first.")
            if users := [
                tenant.name
                for tenant in self._tenants.all()
                if (own := tenant.plan.policy).model == name and number in (own.version, own.shadow)
            ]:
                raise Conflict(f"The {version} is in use. Change the policy of: {some(users)}")
            if not writer.dry_run:
                event = ModelEvent("delete", number, "It was deleted.", writer.key)
                self._catalog.store.delete_version(model, event)
                self._registry.files.sweep()
        return []

    def follow(self, name: str) -> None:
        """Takes up a model's stored record, and with it any change of its live version."""
        known = self._catalog.models.get(name)
        self._catalog.follow(name)
        if model := self._catalog.models.get(name):
            newest = model.versions[max(model.versions)]
            if not (known and newest.number <= max(known.versions)):
                self._registry.prefetch(newest)  # So that its promotion finds it warm here too.
        self._tenants.follow_model(name)

    def tend(self) -> None:
        """Unloads idle versions, and tries again those that could not be loaded."""
        with self._tenants.state_lock:
            tenants = self._tenants.all()
            self._registry.tend({tenant.runtime for tenant in tenants})
            is_due = time.monotonic() > self._retried_at + _RETRY_SECONDS
            failed = {(t.plan.policy.model, t.plan.policy.version) for t in tenants if t.load_error}
            for name, number in filter(lambda own: self._catalog.has(*own), failed):
                if self._registry.opened(version := self._catalog.version(name, number)):
                    self._tenants.follow_model(name)
                elif is_due:
                    self._retried_at = time.monotonic()
                    self._registry.prefetch(version)

    def notices(self) -> list[str]:
        """A line for each stored thing that is not served, since it is bound to another base."""
        tenants = self._tenants.all()
        versions = [model.versions[model.live] for model in self._catalog.models.values()]
        in_use = {own.adapter_set for own in (*versions, *(t.runtime.version for t in tenants))}
        store = self._registry.folder.adapters.store
        uploads = store.outside(in_use) - store.active().keys()
        bases = self._registry.folder.calibrations.store.bases_by_tenant()
        return [
            f"The upload {name} was for another model. It is kept, but not served."
            for name in sorted(uploads)
        ] + [
            f"The tenant {tenant.name}'s own calibration was for another model, so it is served on "
            "this model's. Run `trustlora calibrate --tenant` again."
            for tenant in tenants
            if tenant.name in bases and tenant.runtime.model.digest not in bases[tenant.name]
        ]

    def _check_room(self, name: str) -> None:
        models, limit = self._catalog.models, self._settings.max_models
        if name not in models and len(models) >= limit:
            raise Conflict(f"There are {limit:,} models. Delete one, or raise --max-models.")

    def _switch(
        self,
        action: Literal["promote", "rollback"],
        model: ModelRecord,
        writer: WriteContext,
        *,
        force: bool,
    ) -> Switched:
        name, previous = model.name, self._catalog.model(model.name).live
        runtime = self._registry.require(name, model.live)
        if model.live == previous:
            return Switched(previous, previous, [], [])  # A retry must not be a rollback's target.
        way = "went back" if action == "rollback" else "went"
        cause = f"The model {name} {way} from version {previous} to {model.live}"
        cause += ", by force." if force else "."
        after = self._tenants.propose_live(runtime)
        proposal = Proposal(action, cause, after, f"model {name}")
        if is_gated := action == "promote" and not force:
            await_tables(proposal)
        present = {tenant: self._tenants.get(tenant) for tenant in after}
        hurt = find_hurt(proposal, present)
        if hurt and is_gated and not writer.dry_run:
            impact = assess(proposal, present, must_certify=False)
            raise NotCertified(hurt, impact, 'send "force": true')
        names = [tenant.name for tenant in hurt]
        event = ModelEvent(action, model.live, cause, writer.key, force, names)
        store = partial(self._catalog.store.write, model, event)
        proposal = replace(proposal, store=store, apply=partial(self._catalog.put, model))
        return Switched(model.live, previous, self._tenants.commit(proposal, writer), names)
