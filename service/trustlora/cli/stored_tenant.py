"""A running service's tenant, for commands that work offline."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trustlora.app import Service, build_service
from trustlora.cli.options import existing_database
from trustlora.errors import InvalidInput, NotFound
from trustlora.registry.startup import StandIn
from trustlora.settings import Settings
from trustlora.store.copies import scratch_copy
from trustlora.store.location import name_of
from trustlora.store.tenants import TenantStore
from trustlora.tenants.policy import Policy
from trustlora.tenants.stored_policies import policy_at_start
from trustlora.tenants.tenant import Tenant


@contextmanager
def stored_tenant(
    settings: Settings, name: str, state_dir: Path | None, database_url: str | None
) -> Iterator[tuple[Service, Tenant]]:
    """A tenant with its policy, adapters, calibration and alarms, on a copy of the database.

    `settings.model` must be the version that serves it, or its answers would be another model's.
    """
    location = existing_database(state_dir, database_url)
    with scratch_copy(location) as database:
        if not (policy := policy_at_start(TenantStore(database), name, Policy(coverage=1))):
            raise NotFound(f"{name_of(location)} has no tenant named {name!r}.")
        with build_service(settings, database, StandIn(policy.model)) as service:
            catalog, tenant = service.registry.catalog, service.tenants.get(name)
            if catalog.has(policy.model, policy.version):
                serving = catalog.version(policy.model, policy.version)
                if serving.base != tenant.runtime.model.digest:
                    raise InvalidInput(
                        f"The {serving} serves {name}, and {settings.model} is another. Name that "
                        f"version's folder. GET /v1/models/{policy.model}/versions/"
                        f"{serving.number} gives it as a zip."
                    )
            yield service, tenant
