"""Puts the service together from its parts."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from trustlora.background import BackgroundLoop
from trustlora.calibration.background import Calibrator
from trustlora.cores import usable_cores
from trustlora.engine.lanes import Lanes
from trustlora.engine.scheduler import Scheduler
from trustlora.errors import Unavailable
from trustlora.feedback.labels import LabelRecorder
from trustlora.feedback.prediction_ids import PredictionIdSigner
from trustlora.feedback.recalibration import Recalibrator
from trustlora.feedback.shadow_store import ShadowStore
from trustlora.feedback.state import FeedbackState
from trustlora.inference.decoder import DecoderPool
from trustlora.inference.observer import TrafficObserver
from trustlora.inference.pipeline import InferencePipeline
from trustlora.inference.shadow import ShadowRunner
from trustlora.jobs.certify import Certifier
from trustlora.jobs.improve import ImproveJobs
from trustlora.jobs.runner import JobRunner
from trustlora.jobs.store import JobStore
from trustlora.model.network import pick_device
from trustlora.monitoring.activity import ActivityLog
from trustlora.monitoring.metrics import Metrics
from trustlora.registry.engines import EnginePool
from trustlora.registry.runtime import ModelRuntime
from trustlora.registry.startup import StandIn, adopt_folder, stand_in
from trustlora.registry.versions import ModelRegistry
from trustlora.retention import prune
from trustlora.review.advice import Advisor
from trustlora.review.keeper import PictureKeeper
from trustlora.review.queue import ReviewQueue
from trustlora.review.store import PictureStore
from trustlora.settings import DEFAULT_MODEL, DEFAULT_TENANT, Settings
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
from trustlora.tenants.admission import AdmissionController
from trustlora.tenants.edits import TenantEditor
from trustlora.tenants.keys import KeyManager
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.models import ModelManager
from trustlora.tenants.monitors import TenantMonitors
from trustlora.tenants.replication import Replication
from trustlora.tenants.tuning import Tuner

_PROBE_SECONDS = 0.25
_ALARM_SECONDS = 0.5
_VERSION_SECONDS = 1
_RETENTION_SECONDS = 3600

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Service:
    """The service's parts, as routes and commands use them."""

    settings: Settings
    device_type: str
    database: Database
    metrics: Metrics
    scheduler: Scheduler
    registry: ModelRegistry
    replication: Replication
    tenants: TenantManager
    editor: TenantEditor
    models: ModelManager
    keys: KeyManager
    admission: AdmissionController
    decoder: DecoderPool
    pipeline: InferencePipeline
    shadow: ShadowRunner
    calibrator: Calibrator
    tuner: Tuner
    feedback: FeedbackState
    labels: LabelRecorder
    recalibrator: Recalibrator
    signer: PredictionIdSigner
    keeper: PictureKeeper
    review: ReviewQueue
    advisor: Advisor
    improve: ImproveJobs
    jobs: JobRunner
    stats: StatsReader
    draining: threading.Event = field(default_factory=threading.Event)
    """Set once it has been told to stop, so that load balancers turn elsewhere."""

    @property
    def runtime(self) -> ModelRuntime:
        """The live version of `default`, or that of `--model` if the live one cannot be loaded."""
        catalog, registry = self.registry.catalog, self.registry
        live = None if registry.is_folder_alone else registry.opened(catalog.version(DEFAULT_MODEL))
        return live or registry.folder


@contextmanager
def build_service(
    settings: Settings, database: Database, alone: StandIn | None = None
) -> Iterator[Service]:
    """The service with no background work, which is how commands use it. It changes no tenant.

    It stores `settings.model` as a version of `default`, unless that is to serve `alone`.
    """
    with ExitStack() as stack:
        metrics = Metrics()
        # First, so that no change falls between reading the state and following it.
        replication = Replication(database, metrics)
        device = pick_device(settings.device)
        scheduler = Scheduler(Lanes.of(device), settings, metrics)
        stack.callback(scheduler.close)
        decoder = stack.enter_context(closing(DecoderPool(settings, usable_cores())))
        pool = EnginePool(device, scheduler, settings, metrics)
        registry = ModelRegistry(database, pool, replication.state_lock, settings, metrics)
        stack.callback(registry.close)
        if alone:
            stand_in(registry, settings.model, alone)
        else:
            adopt_folder(registry, settings.model, replication.writing)

        feedback = FeedbackState(database)
        activity = ActivityLog(ActivityStore(database))
        tenants = TenantManager(
            store=TenantStore(database),
            registry=registry,
            feedback=feedback,
            monitors=TenantMonitors(AlarmStore(database), activity, metrics, replication.writing),
            replication=replication,
        )
        editor = TenantEditor(tenants, settings.max_tenants)
        recalibrator = Recalibrator(tenants, feedback)
        keys = KeyManager(AccessStore(database), tenants)
        admission = AdmissionController(settings, keys.rate_limit)
        signer = PredictionIdSigner(shared_secret(database, "prediction ids"))
        calibrator = Calibrator(
            maker_of=registry.owner_of,
            plans=tenants.plans,
            on_table=tenants.follow_table,
            most_pending=settings.max_pending_tables,
        )
        shadows = ShadowStore(database)
        shadow = ShadowRunner(tenants, admission, decoder, calibrator, shadows, metrics)
        models = ModelManager(tenants, settings)
        pictures, jobs = PictureStore(database, settings), JobStore(database)
        keeper = PictureKeeper(pictures, tenants.store, metrics)
        review = ReviewQueue(pictures, keeper, signer)
        certifier = Certifier(
            tenants=tenants,
            feedback=feedback,
            recalibrator=recalibrator,
            calibrator=calibrator,
            decoder=decoder,
            pictures=pictures,
            shadows=shadows,
            signer=signer,
        )
        improve = ImproveJobs(jobs, tenants, models, review, certifier, settings)
        observer = TrafficObserver(tenants.monitors, feedback, shadow, keeper)
        pipeline = InferencePipeline(tenants, admission, decoder, observer, signer)
        metrics.registry.register(TenantGauges(tenants, feedback))
        metrics.queue_images.set_function(lambda: admission.queue.total)
        metrics.trust_queue_images.set_function(lambda: admission.trust_queue.total)
        metrics.pending_tables.set_function(lambda: calibrator.pending)
        metrics.database_up.set_function(lambda: database.is_up)
        yield Service(
            settings=settings,
            device_type=device.type,
            database=database,
            metrics=metrics,
            scheduler=scheduler,
            registry=registry,
            replication=replication,
            tenants=tenants,
            editor=editor,
            models=models,
            keys=keys,
            admission=admission,
            decoder=decoder,
            pipeline=pipeline,
            shadow=shadow,
            calibrator=calibrator,
            tuner=Tuner(tenants, editor, calibrator),
            feedback=feedback,
            labels=LabelRecorder(tenants, feedback, recalibrator, signer),
            recalibrator=recalibrator,
            signer=signer,
            keeper=keeper,
            review=review,
            advisor=Advisor(pictures, feedback.label_store),
            improve=improve,
            jobs=JobRunner(jobs, improve.work, metrics),
            stats=StatsReader(tenants, feedback),
        )


@contextmanager
def open_service(settings: Settings) -> Iterator[Service]:
    """The running service: loaded, warm, and with its background threads started."""
    with ExitStack() as stack:
        location = locate(settings.state_dir, settings.database_url)
        database = stack.enter_context(open_database(location, timeout=settings.database_timeout))
        service = stack.enter_context(build_service(settings, database))
        tenants = service.tenants
        for notice in service.models.notices():
            _log.warning("%s", notice)
        tenants.start()
        # So that the first caller does not pay for the merge and torch's lazy set-up.
        default = tenants.get(DEFAULT_TENANT)
        default.runtime.load().result().runs_finitely(default.plan.mix)
        service.registry.pool.is_serving = True

        stack.enter_context(BackgroundLoop("database", database.probe, _PROBE_SECONDS))
        stack.enter_context(tenants.monitors.activity.flushing())
        stack.enter_context(service.calibrator.loop)
        stack.enter_context(service.shadow.loop)
        stack.enter_context(BackgroundLoop("versions", service.models.tend, _VERSION_SECONDS))
        following = service.replication.following(
            {
                # First, so that a deleted tenant's key never reaches a new one of the same name.
                "access": service.keys.follow,
                "model": service.models.follow,
                "adapter": tenants.follow_adapter,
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
        stack.callback(_if_possible, service.keeper.flush)
        stack.enter_context(service.keeper.loop)
        stack.enter_context(service.jobs.running())
        yield service


def _if_possible(write: Callable[[], None]) -> None:
    with suppress(Unavailable):
        write()
