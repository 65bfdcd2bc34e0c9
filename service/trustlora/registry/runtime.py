"""`ModelRuntime`: everything that belongs to one open version of a model."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial

from trustlora.calibration.sets import CalibrationSets
from trustlora.calibration.spot_check import SpotCheck
from trustlora.calibration.trust_references import TrustReferences
from trustlora.engine.jobs import Arrays
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix
from trustlora.registry.adapters import AdapterRegistry
from trustlora.registry.engines import SERVICE, LoadedModel, ModelEngine
from trustlora.store.database import Database
from trustlora.store.models import VersionRecord


class ModelRuntime:
    """A version that tenants can be planned on, with its adapters, tables and preprocessing.

    Its `engine` holds the backbone, and so nearly all of its memory. That may be unloaded while
    tenants keep their plans, and is then loaded again by the first request.
    """

    def __init__(
        self,
        version: VersionRecord,
        loaded: LoadedModel,
        database: Database,
        reload: Callable[["ModelRuntime"], Future[ModelEngine]],
    ) -> None:
        self.version = version
        self.model = model = loaded.info
        self.labels = model.manifest.labels
        self.preprocessing = model.manifest.preprocessing
        self.fingerprints = loaded.fingerprints
        self.decoder = loaded.engine.decoder
        self.paths = loaded.engine.paths
        self.least_subsampled_edge = loaded.engine.least_subsampled_edge
        self.engine: ModelEngine | None = loaded.engine
        self.used_at = time.monotonic()
        self.adapters = AdapterRegistry(model, database, version.adapter_set)
        spot_check = SpotCheck(self._run_now, self._mix)
        self.calibrations = CalibrationSets(model, loaded.held_out, database, spot_check)
        self.trust_references = TrustReferences(
            partial(self.run_in_background, trust=True), loaded.engine.trust_executor.batch_size
        )
        self._reload = reload

    def use(self) -> ModelEngine | None:
        """Its engine if that is loaded. This counts as a use."""
        self.used_at = time.monotonic()
        return self.engine

    def load(self) -> Future[ModelEngine]:
        """Its engine, at once if it is loaded. This counts as a use."""
        if not (engine := self.use()):
            return self._reload(self)
        future: Future[ModelEngine] = Future()
        future.set_result(engine)
        return future

    def run_in_background(
        self, mix: Mix, views: list[Pixels], *, trust: bool = False, int8: bool = False
    ) -> Arrays:
        """Runs calibration views behind tenants' jobs, and waits for their outputs."""
        return self.load().result().run_views(None, mix, views, trust=trust, int8=int8)

    def close(self) -> None:
        self.trust_references.close()
        self.calibrations.close()
        self.engine = None

    def _run_now(self, mix: Mix, views: list[Pixels], *, trust: bool = False) -> Arrays:
        """Runs a few views in a turn of their own, since a start or a request waits for them."""
        return self.load().result().run_views(SERVICE, mix, views, trust=trust)

    def _mix(self, coefficients: Mapping[str, float]) -> Mix | None:
        adapters = self.adapters.active
        if coefficients.keys() - adapters.keys():
            return None
        return Mix.of(self.model.digest, adapters, coefficients)
