"""What would become of a service's state if it started on a model."""

from contextlib import closing
from dataclasses import dataclass

from trustlora.calibration.sets import CalibrationSets
from trustlora.model.folder import Model
from trustlora.registry.adapters import active_adapters
from trustlora.store.adapters import AdapterStore
from trustlora.store.calibrations import CalibrationStore
from trustlora.store.database import Database
from trustlora.store.tenants import TenantStore
from trustlora.tenants.plan import Plan, Planner
from trustlora.tenants.policy import Policy
from trustlora.tenants.stored_policies import policies_at_start


@dataclass(frozen=True)
class Outlook:
    plans: dict[str, Plan]
    """By tenant."""
    notices: list[str]


def left_behind(model: Model, database: Database) -> list[str]:
    """A line for each stored thing that is bound to another base."""
    uploads = AdapterStore(database, model.digest)
    stale_uploads = uploads.for_other_bases() - uploads.active().keys()
    stale_tenants = CalibrationStore(database, model.digest).tenants_for_other_bases()
    return [
        f"The upload {name} was for another model. It is kept, but not served."
        for name in sorted(stale_uploads)
    ] + [
        f"The tenant {name}'s own calibration was for another model, so it is served on this "
        "model's. Run `trustlora calibrate --tenant` again."
        for name in sorted(stale_tenants)
    ]


def policies_in(database: Database, planner: Planner) -> dict[str, Policy]:
    return policies_at_start(TenantStore(database), planner.defaults)


def outlook(model: Model, database: Database) -> Outlook:
    planner = Planner(model)
    adapters = active_adapters(model, AdapterStore(database, model.digest))
    policies = policies_in(database, planner)
    with closing(CalibrationSets(model, database)) as calibrations:
        audited = calibrations.audited
        plans = {
            name: planner.plan(policies[name], adapters, calibrations.of(name), audited.get(name))
            for name in sorted(policies)
        }
    return Outlook(plans, left_behind(model, database))
