"""`ModelRuntime`: everything that belongs to one loaded version of a model."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np

from trustlora.calibration.sets import CalibrationSets
from trustlora.calibration.spot_check import SpotCheck
from trustlora.calibration.trust_references import TrustReferences
from trustlora.engine.autotune import choose_backend
from trustlora.engine.executor import Executor
from trustlora.engine.inputs import Image, why_not_on_device
from trustlora.engine.jobs import Arrays, Job, Results, are_finite
from trustlora.engine.scheduler import Scheduler
from trustlora.errors import InvalidInput
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.model.folder import Model
from trustlora.model.network import Network
from trustlora.monitoring.metrics import Metrics
from trustlora.registry.adapters import AdapterRegistry
from trustlora.settings import Decoder, Settings
from trustlora.store.database import Database
from trustlora.trust.executor import TrustExecutor

# No tenant can have this name, so the service's own checks take their own turn in the queue.
_SERVICE = ""

_log = logging.getLogger(__name__)


class ModelRuntime:
    """A model that is ready to serve, with its adapters, tables, preprocessing and executors.

    It owns no device thread and no cache. Any number of runtimes share one scheduler, and with it
    the weight cache's budget.
    """

    def __init__(
        self,
        model: Model,
        database: Database,
        scheduler: Scheduler,
        settings: Settings,
        metrics: Metrics,
    ) -> None:
        self.model = model
        self.labels = model.manifest.labels
        self.preprocessing = steps = model.manifest.preprocessing
        self.adapters = AdapterRegistry(model, database)
        self.decoder = _choose_decoder(model.network, settings.decoder)
        choice = choose_backend(model, settings)
        self.executor = Executor(choice, steps, scheduler.lanes, scheduler.cache, metrics)
        self.trust_executor = TrustExecutor(model.network, scheduler, metrics)
        self.calibrations = CalibrationSets(model, database, SpotCheck(self._run_now, self._mix))
        self.trust_references = TrustReferences(
            partial(self.run_in_background, trust=True), self.trust_executor.batch_size
        )
        self._scheduler = scheduler

    def submit(
        self, tenant: str | None, mix: Mix, images: Sequence[Image], *, trust: bool = False
    ) -> Future[Results]:
        """Queues one job, for the network's outputs or for TRUST. It needs at least one image."""
        executor = self.trust_executor if trust else self.executor
        return self._scheduler.submit(Job(executor, tenant, mix, images))

    def run_in_background(self, mix: Mix, views: list[Pixels], *, trust: bool = False) -> Arrays:
        """Runs calibration views behind tenants' jobs, and waits for their outputs."""
        return self._run_views(None, mix, views, trust)

    def _run_now(self, mix: Mix, views: list[Pixels], *, trust: bool = False) -> Arrays:
        """Runs a few views in a turn of their own, since a start or a request waits for them."""
        return self._run_views(_SERVICE, mix, views, trust)

    def _run_views(self, tenant: str | None, mix: Mix, views: list[Pixels], trust: bool) -> Arrays:
        pixels = list(map(self.preprocessing.enlarge, views))
        arrays = self.submit(tenant, mix, pixels, trust=trust).result().complete_arrays()
        return arrays if trust else arrays[:-1]  # Without the thumbnails.

    def _mix(self, coefficients: Mapping[str, float]) -> Mix | None:
        adapters = self.adapters.active
        if coefficients.keys() - adapters.keys():
            return None
        return Mix.of(self.model.digest, adapters, coefficients)

    def runs_finitely(self, mix: Mix) -> bool:
        """Whether a mix gives finite outputs for an image of noise."""
        size = self.preprocessing.input_size
        noise = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
        return are_finite(self.submit(_SERVICE, mix, [noise]).result().complete_arrays())

    def notices(self) -> list[str]:
        """A line for each stored thing that is not served, since it is bound to another base."""
        uploads = self.adapters.store.for_other_bases() - self.adapters.store.active().keys()
        return [
            f"The upload {name} was for another model. It is kept, but not served."
            for name in sorted(uploads)
        ] + [
            f"The tenant {name}'s own calibration was for another model, so it is served on this "
            "model's. Run `trustlora calibrate --tenant` again."
            for name in sorted(self.calibrations.store.tenants_for_other_bases())
        ]

    def close(self) -> None:
        self.trust_references.close()
        self.calibrations.close()
        self._scheduler.cache.clear(self.executor.network)


def _choose_decoder(network: Network, wanted: Decoder) -> Decoder:
    if wanted == "device" or (wanted == "auto" and network.device.type == "cuda"):
        if not (problem := why_not_on_device(network.preprocessing, network.device)):
            return "device"
        if wanted == "device":
            raise InvalidInput(f"--decoder device cannot be used: {problem}")
        _log.warning("JPEGs are decoded on the CPU, since on the device %s", problem)
    return "reduced" if wanted == "auto" else wanted
