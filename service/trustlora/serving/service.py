"""The service's parts, put together."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trustlora.model.folder import Model, load_model
from trustlora.model.network import pick_device
from trustlora.monitoring.metrics import Metrics
from trustlora.serving.adapters import Adapters, active_adapters
from trustlora.serving.calibrations import Calibrations
from trustlora.serving.calibrator import Calibrator
from trustlora.serving.check import left_behind
from trustlora.serving.plan import Planner
from trustlora.serving.predictor import Predictor
from trustlora.serving.tenants import DEFAULT_TENANT, Tenants
from trustlora.serving.tuning import Tuner
from trustlora.settings import Settings
from trustlora.store.adapters import AdapterStore
from trustlora.store.calibrations import CalibrationStore
from trustlora.store.database import database_path, open_database
from trustlora.store.tenants import TenantStore

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    settings: Settings
    model: Model
    database_path: Path
    metrics: Metrics
    predictor: Predictor
    tenants: Tenants
    adapters: Adapters
    tuner: Tuner


@contextmanager
def open_service(settings: Settings) -> Iterator[Service]:
    with ExitStack() as stack:
        path = database_path(settings.state_dir, settings.database_url)
        database = stack.enter_context(open_database(path))
        model = load_model(settings.model, pick_device(settings.device))
        for notice in left_behind(model, database):
            _log.warning("%s", notice)
        metrics, planner = Metrics(), Planner(model)
        uploads = AdapterStore(database, model.digest)
        calibrations = Calibrations(model, CalibrationStore(database, model.digest))
        stack.enter_context(closing(calibrations))
        active = active_adapters(model, uploads)
        tenants = Tenants(
            TenantStore(database), planner, active, calibrations, metrics, settings.max_tenants
        )
        predictor = stack.enter_context(closing(Predictor(model, settings, metrics)))
        # So that the first caller does not pay for the merge and torch's lazy set-up.
        predictor.runs_finitely(tenants.get(DEFAULT_TENANT).plan.mix)
        calibrator = Calibrator(model, tenants, predictor.worker, metrics)
        stack.enter_context(closing(calibrator))
        adapters = Adapters(model, uploads, tenants, predictor)
        tuner = Tuner(planner, tenants, calibrator)
        yield Service(settings, model, path, metrics, predictor, tenants, adapters, tuner)
