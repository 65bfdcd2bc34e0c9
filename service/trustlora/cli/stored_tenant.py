"""A running service's tenant, for commands that work offline."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trustlora.app import Service, build_service
from trustlora.cli.options import existing_database
from trustlora.cli.output import say
from trustlora.errors import InvalidInput, NotFound
from trustlora.model.archive import model_files
from trustlora.registry.catalog import Catalog
from trustlora.registry.startup import StandIn
from trustlora.settings import Settings
from trustlora.store.copies import scratch_copy
from trustlora.store.location import name_of
from trustlora.store.model_files import ModelFileStore, list_chunks
from trustlora.store.tenants import TenantStore
from trustlora.tenants.policy import Policy
from trustlora.tenants.stored_policies import policy_at_start
from trustlora.tenants.tenant import Tenant


def check_tenant_is_named(
    name: str | None, state_dir: Path | None, database_url: str | None
) -> None:
    """Refuses a database with no tenant, or the model's defaults would pass for a stored policy."""
    if name is None and (state_dir or database_url):
        flag = "--state-dir" if state_dir else "--database-url"
        raise InvalidInput(f"{flag} is read only for a --tenant. Name one, such as default.")


@contextmanager
def stored_tenant(
    settings: Settings,
    name: str,
    folder: Path | None,
    state_dir: Path | None,
    database_url: str | None,
) -> Iterator[tuple[Service, Tenant]]:
    """A tenant with its version, policy, adapters and alarms, on a copy of the database.

    A `folder` must have that version's weights, or the answers would be another model's.
    """
    location = existing_database(state_dir, database_url)
    with scratch_copy(location) as database, tempfile.TemporaryDirectory() as unpacked:
        if not (policy := policy_at_start(TenantStore(database), name, Policy(coverage=1))):
            raise NotFound(f"{name_of(location)} has no tenant named {name!r}.")
        catalog = Catalog(database)
        is_stored = catalog.has(policy.model, policy.version)
        serving = catalog.version(policy.model, policy.version) if is_stored else None
        is_named = folder is not None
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
            if (
                is_named
                and serving
                and serving.files not in (None, list_chunks(model_files(folder)))
            ):
                say(
                    f"Note: {folder} has the weights of {serving}, which serves {name}, but "
                    "other files differ, and so may its thresholds. Leave it out to use the "
                    "served ones."
                )
            yield service, tenant
