"""The service's parts, put together."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from trustlora.calibration.background import Calibrator
from trustlora.calibration.sets import CalibrationSets
from trustlora.calibration.trust_references import TrustScorer
from trustlora.feedback.label_store import LabelStore
from trustlora.feedback.labels import LabelRecorder
from trustlora.feedback.prediction_ids import PredictionIdSigner
from trustlora.feedback.recalibration import Recalibrator
from trustlora.feedback.recalibration_store import RecalibrationStore
from trustlora.feedback.state import Auditor
from trustlora.inference.explain import Explainer
from trustlora.inference.pipeline import InferencePipeline
from trustlora.model.folder import Model, load_model
from trustlora.model.network import pick_device
from trustlora.monitoring.activity import ActivityLog
from trustlora.monitoring.metrics import Metrics
from trustlora.registry.adapters import Adapters, active_adapters
from trustlora.registry.runtime import Predictor
from trustlora.settings import Settings
from trustlora.stats.reader import StatsReader
from trustlora.store.access import AccessStore
from trustlora.store.activity import ActivityStore
from trustlora.store.adapters import AdapterStore
from trustlora.store.location import locate
from trustlora.store.opening import open_database
from trustlora.store.secrets import shared_secret
from trustlora.store.tenants import TenantStore
from trustlora.tenants.check import left_behind
from trustlora.tenants.keys import KeyManager
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.monitors import TenantMonitors
from trustlora.tenants.plan import Planner
from trustlora.tenants.rate_limits import RateLimits
from trustlora.tenants.replication import Replication
from trustlora.tenants.stored_policies import DEFAULT_TENANT
from trustlora.tenants.tuning import Tuner

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    settings: Settings
    model: Model
    database_name: str
    metrics: Metrics
    predictor: Predictor
    tenants: TenantManager
    adapters: Adapters
    tuner: Tuner
    answerer: InferencePipeline
    explainer: Explainer
    feedback: LabelRecorder
    recalibrator: Recalibrator
    stats: StatsReader
    grants: KeyManager
    replication: Replication
    draining: threading.Event = field(default_factory=threading.Event)
    """Set once it has been told to stop, so that load balancers turn elsewhere."""


@contextmanager
def open_service(settings: Settings) -> Iterator[Service]:
    with ExitStack() as stack:
        location = locate(settings.state_dir, settings.database_url)
        database = stack.enter_context(open_database(location))
        model = load_model(settings.model, pick_device(settings.device))
        for notice in left_behind(model, database):
            _log.warning("%s", notice)
        metrics, planner = Metrics(), Planner(model)
        replication = Replication(database, metrics)
        uploads = AdapterStore(database, model.digest)
        labels, recalibrations = LabelStore(database), RecalibrationStore(database, model.digest)
        calibrations = stack.enter_context(closing(CalibrationSets(model, database)))
        monitors = TenantMonitors(metrics, ActivityLog(ActivityStore(database)), Auditor(labels))
        stack.enter_context(closing(monitors))
        active = active_adapters(model, uploads)
        tenants = TenantManager(
            *(TenantStore(database), planner, active, calibrations, monitors, replication),
            settings.max_tenants,
        )
        predictor = stack.enter_context(closing(Predictor(model, settings, metrics)))
        # So that the first caller does not pay for the merge and torch's lazy set-up.
        predictor.runs_finitely(tenants.get(DEFAULT_TENANT).plan.mix)
        calibrator = Calibrator(
            model, tenants, predictor.worker, metrics, settings.max_pending_tables
        )
        stack.enter_context(closing(calibrator))
        trust = TrustScorer(predictor.worker, model.manifest.preprocessing, settings, metrics)
        stack.enter_context(closing(trust))
        signer = PredictionIdSigner(shared_secret(database, "prediction ids"), model.digest)
        adapters = Adapters(model, uploads, tenants, predictor)
        grants = KeyManager(AccessStore(database), tenants)
        following = replication.following(
            {
                # First, so that a deleted tenant's key never reaches a new one of the same name.
                "access": grants.follow,
                "adapter": adapters.follow,
                "tables": tenants.follow_tables,
                "tenant": tenants.follow,
                "labels": lambda tenant: monitors.audits.labels_came([tenant]),
            }
        )
        stack.enter_context(following)
        rate_limits = RateLimits(settings.rate_limit, grants.rate_limit)
        yield Service(
            *(settings, model, database.name, metrics, predictor, tenants, adapters),
            Tuner(planner, tenants, calibrator),
            InferencePipeline(predictor, trust, monitors, signer, rate_limits),
            Explainer(predictor, tenants, monitors),
            LabelRecorder(model.manifest.labels, signer, labels, tenants, monitors.audits),
            Recalibrator(recalibrations, planner, tenants, monitors),
            StatsReader(tenants, monitors),
            grants,
            replication,
        )
