"""Puts the service together from its parts."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from trustlora.background import BackgroundLoop
from trustlora.calibration.background import Calibrator
from trustlora.engine.lanes import Lanes
from trustlora.engine.scheduler import Scheduler
from trustlora.errors import Unavailable
from trustlora.feedback.labels import LabelRecorder
from trustlora.feedback.prediction_ids import PredictionIdSigner
from trustlora.feedback.recalibration import Recalibrator
from trustlora.feedback.state import FeedbackState
from trustlora.inference.decoder import DecoderPool
from trustlora.inference.pipeline import InferencePipeline
from trustlora.model.folder import Model, load_model
from trustlora.model.network import pick_device
from trustlora.monitoring.activity import ActivityLog
from trustlora.monitoring.metrics import Metrics
from trustlora.registry.runtime import ModelRuntime
from trustlora.retention import prune
from trustlora.settings import DEFAULT_TENANT, Settings
from trustlora.stats.gauges import TenantGauges
from trustlora.stats.reader import StatsReader
from trustlora.store.access import AccessStore
from trustlora.store.activity import ActivityStore
from trustlora.store.alarms import AlarmStore
from trustlora.store.database import Database
from trustlora.store.location import locate
from trustlora.store.opening import open_database
from trustlora.store.secrets import shared_secret
from trustlora.store.tenants import TenantStore
from trustlora.tenants.adapters import AdapterManager
from trustlora.tenants.admission import AdmissionController
from trustlora.tenants.edits import TenantEditor
from trustlora.tenants.keys import KeyManager
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.monitors import TenantMonitors
from trustlora.tenants.replication import Replication
from trustlora.tenants.tuning import Tuner

_PROBE_SECONDS = 0.25
_ALARM_SECONDS = 0.5
_RETENTION_SECONDS = 3600

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Service:
    """The service's parts, as routes and commands use them."""

    settings: Settings
    database: Database
    metrics: Metrics
    scheduler: Scheduler
    runtime: ModelRuntime
    replication: Replication
    tenants: TenantManager
    editor: TenantEditor
    adapters: AdapterManager
    keys: KeyManager
    admission: AdmissionController
    pipeline: InferencePipeline
    calibrator: Calibrator
    tuner: Tuner
    feedback: FeedbackState
    labels: LabelRecorder
    recalibrator: Recalibrator
    stats: StatsReader
    draining: threading.Event = field(default_factory=threading.Event)
    """Set once it has been told to stop, so that load balancers turn elsewhere."""


@contextmanager
def build_service(settings: Settings, model: Model, database: Database) -> Iterator[Service]:
    """The service with no background work, which is how commands use it. It changes no tenant."""
    with ExitStack() as stack:
        metrics = Metrics()
        # First, so that no change falls between reading the state and following it.
        replication = Replication(database, metrics)
        scheduler = Scheduler(Lanes.of(model.network.device), settings, metrics)
        stack.callback(scheduler.close)
        decoder = stack.enter_context(closing(DecoderPool(settings)))
        runtime = ModelRuntime(model, database, scheduler, settings, metrics)
        stack.callback(runtime.close)

        feedback = FeedbackState(database, model.digest)
        activity = ActivityLog(ActivityStore(database))
        tenants = TenantManager(
            store=TenantStore(database),
            runtime=runtime,
            feedback=feedback,
            monitors=TenantMonitors(AlarmStore(database), activity, metrics, replication.writing),
            replication=replication,
        )
        editor = TenantEditor(tenants, settings.max_tenants)
        recalibrator = Recalibrator(tenants, feedback)
        keys = KeyManager(AccessStore(database), tenants)
        admission = AdmissionController(settings, keys.rate_limit)
        signer = PredictionIdSigner(shared_secret(database, "prediction ids"), model.digest)
        calibrator = Calibrator(
            model=model,
            run=runtime.run_in_background,
            plans=tenants.plans,
            on_table=tenants.follow_table,
            most_pending=settings.max_pending_tables,
        )
        metrics.registry.register(TenantGauges(tenants, feedback))
        metrics.queue_images.set_function(lambda: admission.queue.total)
        metrics.trust_queue_images.set_function(lambda: admission.trust_queue.total)
        metrics.pending_tables.set_function(lambda: calibrator.pending)
        metrics.database_up.set_function(lambda: database.is_up)
        yield Service(
            settings=settings,
            database=database,
            metrics=metrics,
            scheduler=scheduler,
            runtime=runtime,
            replication=replication,
            tenants=tenants,
            editor=editor,
            adapters=AdapterManager(tenants),
            keys=keys,
            admission=admission,
            pipeline=InferencePipeline(tenants, admission, decoder, feedback, signer),
            calibrator=calibrator,
            tuner=Tuner(tenants, editor, calibrator),
            feedback=feedback,
            labels=LabelRecorder(tenants, feedback, recalibrator, signer),
            recalibrator=recalibrator,
            stats=StatsReader(tenants, feedback),
        )


@contextmanager
def open_service(settings: Settings) -> Iterator[Service]:
    """The running service: loaded, warm, and with its background threads started."""
    with ExitStack() as stack:
        location = locate(settings.state_dir, settings.database_url)
        database = stack.enter_context(open_database(location))
        model = load_model(settings.model, pick_device(settings.device))
        service = stack.enter_context(build_service(settings, model, database))
        tenants = service.tenants
        for notice in service.runtime.notices():
            _log.warning("%s", notice)
        tenants.start()
        # So that the first caller does not pay for the merge and torch's lazy set-up.
        service.runtime.runs_finitely(tenants.get(DEFAULT_TENANT).plan.mix)

        stack.enter_context(BackgroundLoop("database", database.probe, _PROBE_SECONDS))
        stack.enter_context(tenants.monitors.activity.flushing())
        stack.enter_context(service.calibrator.loop)
        following = service.replication.following(
            {
                # First, so that a deleted tenant's key never reaches a new one of the same name.
                "access": service.keys.follow,
                "adapter": service.adapters.follow,
                "tables": tenants.follow_stored_tables,
                "tenant": tenants.follow,
                "labels": service.labels.follow,
                "alarms": tenants.follow,
            }
        )
        stack.enter_context(following)
        stack.callback(_if_possible, tenants.monitors.save)
        stack.enter_context(BackgroundLoop("alarms", tenants.monitors.save, _ALARM_SECONDS))
        pruning = partial(prune, settings, database, tenants, service.feedback)
        _if_possible(pruning)  # Or a service that restarts every hour would never get to it.
        stack.enter_context(BackgroundLoop("retention", pruning, _RETENTION_SECONDS))
        yield service


def _if_possible(write: Callable[[], None]) -> None:
    with suppress(Unavailable):
        write()
