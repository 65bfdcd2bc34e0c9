"""The service's parts, put together."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trustlora.model.folder import Model, load_model
from trustlora.model.network import pick_device
from trustlora.monitoring.metrics import Metrics
from trustlora.serving.adapters import Adapters, active_adapters
from trustlora.serving.plan import Planner
from trustlora.serving.predictor import Predictor
from trustlora.serving.tenants import DEFAULT_TENANT, Tenants
from trustlora.settings import Settings
from trustlora.store.adapters import AdapterStore
from trustlora.store.database import database_path, open_database
from trustlora.store.tenants import TenantStore


@dataclass(frozen=True)
class Service:
    settings: Settings
    model: Model
    database_path: Path
    metrics: Metrics
    predictor: Predictor
    tenants: Tenants
    adapters: Adapters


@contextmanager
def open_service(settings: Settings) -> Iterator[Service]:
    with open_database(database_path(settings.state_dir, settings.database_url)) as database:
        model = load_model(settings.model, pick_device(settings.device))
        metrics = Metrics()
        uploads = AdapterStore(database, model.digest)
        active = active_adapters(model, uploads)
        tenants = Tenants(
            TenantStore(database), Planner(model), active, metrics, settings.max_tenants
        )
        with closing(Predictor(model, settings, metrics)) as predictor:
            # So that the first caller does not pay for the merge and torch's lazy set-up.
            predictor.runs_finitely(tenants.get(DEFAULT_TENANT).plan.mix)
            adapters = Adapters(model, uploads, tenants, predictor)
            yield Service(settings, model, database.path, metrics, predictor, tenants, adapters)
