"""A running service's tenant, for commands that work offline."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trustlora.app import Service, build_service
from trustlora.cli.options import existing_database
from trustlora.errors import InvalidInput, NotFound
from trustlora.registry.catalog import Catalog
from trustlora.registry.startup import StandIn
from trustlora.settings import Settings
from trustlora.store.copies import scratch_copy
from trustlora.store.location import name_of
from trustlora.store.model_files import ModelFileStore
from trustlora.store.tenants import TenantStore
from trustlora.tenants.policy import Policy
from trustlora.tenants.stored_policies import policy_at_start
from trustlora.tenants.tenant import Tenant


@contextmanager
def stored_tenant(
    settings: Settings,
    name: str,
    folder: Path | None,
    state_dir: Path | None,
    database_url: str | None,
) -> Iterator[tuple[Service, Tenant]]:
    """A tenant with its version, policy, adapters and alarms, on a copy of the database.

    A `folder` must be that version, or the answers would be another model's.
    """
    location = existing_database(state_dir, database_url)
    with scratch_copy(location) as database, tempfile.TemporaryDirectory() as unpacked:
        if not (policy := policy_at_start(TenantStore(database), name, Policy(coverage=1))):
            raise NotFound(f"{name_of(location)} has no tenant named {name!r}.")
        catalog = Catalog(database)
        is_stored = catalog.has(policy.model, policy.version)
        serving = catalog.version(policy.model, policy.version) if is_stored else None
        if folder is None:
            if not (serving and serving.files):
                raise InvalidInput(f"The database does not hold {name}'s model. Name its folder.")
            ModelFileStore(database).extract(serving.files, folder := Path(unpacked))
        settings = settings.model_copy(update={"model": folder})
        with build_service(settings, database, StandIn(policy.model)) as service:
            tenant = service.tenants.get(name)
            if serving and serving.base != tenant.runtime.model.digest:
                raise InvalidInput(
                    f"The {serving} serves {name}, and {folder} is another model. Leave it out."
                )
            yield service, tenant
