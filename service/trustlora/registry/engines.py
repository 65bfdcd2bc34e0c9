"""Puts model folders on the device, with one copy of each backbone."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.held_out_file import open_model_images
from trustlora.engine.autotune import choose_backend
from trustlora.engine.cpu import using_threads
from trustlora.engine.executor import Executor, Int8Executor
from trustlora.engine.inputs import Image, least_subsampled_edge, why_not_on_device
from trustlora.engine.int8_choice import choose_int8
from trustlora.engine.jobs import Arrays, Job, Results, are_finite
from trustlora.engine.numerical_check import NumericalCheck
from trustlora.engine.scheduler import Scheduler
from trustlora.engine.serving_paths import Int8Use, ServingPaths
from trustlora.engine.shared_backbone import SharedBackbone
from trustlora.errors import InvalidInput
from trustlora.images.preprocess import Pixels, Preprocessing
from trustlora.lora.mix import Mix
from trustlora.model.fingerprints import Fingerprints, read_fingerprints
from trustlora.model.folder import ModelInfo, load_backbone, read_model, verified_source
from trustlora.model.manifest import Manifest
from trustlora.model.network import Network
from trustlora.model.source import Source
from trustlora.model.untrusted import check_reference, check_source
from trustlora.monitoring.metrics import Metrics
from trustlora.settings import Decoder, Settings
from trustlora.trust.executor import TrustExecutor

# No tenant can have this name, so the service's own checks take their own turn in the queue.
SERVICE = ""

_log = logging.getLogger(__name__)


class ModelEngine:
    """One version on the device: its head and its task delta, on a backbone that it may share.

    Whoever holds one can use it, even once its version has been unloaded.
    """

    def __init__(
        self,
        model: ModelInfo,
        backbone: SharedBackbone,
        scheduler: Scheduler,
        wanted_decoder: Decoder,
        metrics: Metrics,
    ) -> None:
        self.backbone = backbone
        self.preprocessing = steps = model.manifest.preprocessing
        self.decoder = _choose_decoder(steps, backbone.network.device, wanted_decoder)
        self.least_subsampled_edge = 0
        if self.decoder == "device":
            self.least_subsampled_edge = least_subsampled_edge(steps, backbone.network.device)
        reference = backbone.reference.with_head(model.head)
        parts = reference.network.head, steps, scheduler.cache, metrics
        self.executor = Executor(backbone, *parts)
        self.int8_executor = Int8Executor(backbone.int8, *parts) if backbone.int8.runner else None
        self.paths = ServingPaths(backbone.int8.use, self.decoder == "reduced")
        self.trust_executor = TrustExecutor(reference, scheduler, metrics)
        self._task_delta = model.task_delta
        self._with_task_delta: WeakKeyDictionary[Mix, Mix] = WeakKeyDictionary()
        self._scheduler = scheduler

    def submit(
        self,
        tenant: str | None,
        mix: Mix,
        images: Sequence[Image],
        *,
        trust: bool = False,
        int8: bool = False,
    ) -> Future[Results]:
        """Queues one job, for the network's outputs or for TRUST. It needs at least one image."""
        executor = self.trust_executor if trust else self.int8_executor if int8 else self.executor
        assert executor is not None
        if not (whole := self._with_task_delta.get(mix)):
            whole = self._with_task_delta[mix] = mix.with_task_delta(self._task_delta)
        return self._scheduler.submit(Job(executor, tenant, whole, images))

    def run_views(
        self,
        tenant: str | None,
        mix: Mix,
        views: list[Pixels],
        *,
        trust: bool = False,
        int8: bool = False,
    ) -> Arrays:
        """Runs calibration views, and waits for their outputs."""
        pixels = list(map(self.preprocessing.enlarge, views))
        arrays = self.submit(tenant, mix, pixels, trust=trust, int8=int8).result().complete_arrays()
        return arrays if trust else arrays[:-1]  # Without the thumbnails.

    def runs_finitely(self, mix: Mix) -> bool:
        """Whether a mix gives finite outputs for an image of noise. This also warms it."""
        size = self.preprocessing.input_size
        noise = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
        return are_finite(self.submit(SERVICE, mix, [noise]).result().complete_arrays())


@dataclass(frozen=True)
class LoadedModel:
    """A model folder that has been read, and is no longer needed on disk."""

    info: ModelInfo
    engine: ModelEngine
    fingerprints: Fingerprints
    held_out: HeldOut | None

    def close(self) -> None:
        if self.held_out:
            self.held_out.known.file.close()


class EnginePool:
    """Loads model folders, on any thread. A backbone stays for as long as an engine holds it."""

    def __init__(
        self, device: torch.device, scheduler: Scheduler, settings: Settings, metrics: Metrics
    ) -> None:
        self.is_serving = False
        """Whether requests may be under way, which a load must then not hold up."""
        self._device = device
        self._scheduler = scheduler
        self._settings = settings
        self._metrics = metrics
        self._backbones: WeakValueDictionary[object, SharedBackbone] = WeakValueDictionary()
        self._int8_uses: dict[object, Int8Use] = {}
        """By backbone. Plans outlast an unload, so each must come back as it was."""
        # The libraries change global state while they load a checkpoint.
        self._building = threading.Lock()
        metrics.loaded_backbones.set_function(lambda: len(self._backbones))

    def load(self, folder: Path, manifest: Manifest, *, is_upload: bool = False) -> LoadedModel:
        if is_upload:
            check_reference(manifest.backbone)
        with verified_source(folder, manifest.backbone) as source:
            if is_upload:
                check_source(source)
            key = _sharing_key(manifest, source)
            if backbone := self._backbones.get(key):
                info = read_model(folder, manifest, backbone.layers)
            else:
                with self._building:
                    info, backbone = self._build(key, folder, manifest, source)
        parts = backbone, self._scheduler, self._settings.decoder, self._metrics
        engine, fingerprints = ModelEngine(info, *parts), read_fingerprints(info)
        return LoadedModel(info, engine, fingerprints, open_model_images(info))

    def release_cache(self) -> None:
        """Drops the merged weights of backbones that are gone, which would keep them in memory."""
        self._scheduler.cache.clear(but=[own.network for own in self._backbones.copy().values()])

    def _build(
        self, key: object, folder: Path, manifest: Manifest, source: Source
    ) -> tuple[ModelInfo, SharedBackbone]:
        if shared := self._backbones.get(key):  # Another thread was first.
            return read_model(folder, manifest, shared.layers), shared
        settings, lanes = self._settings, self._scheduler.lanes
        int8_use = self._int8_uses.get(key)
        if self.is_serving:
            # An export to ONNX holds the interpreter for seconds, and a capture holds the device.
            backend = "torch" if settings.backend == "auto" else settings.backend
            settings = settings.model_copy(update={"backend": backend, "cuda_graphs": False})
            int8_use = int8_use or (None if settings.precision == "int8" else "never")
        with using_threads(1 if self.is_serving else lanes.threads):
            backbone = load_backbone(source, manifest.backbone)
            info = read_model(folder, manifest, backbone.layers)
            network = Network(backbone, info.head, manifest.preprocessing).to(self._device)
            probe = NumericalCheck(info, network)
            choice = choose_backend(info, network, settings, lanes, probe)
            int8 = choose_int8(info, network, self._settings, lanes, probe, choice, int8_use)
            shared = SharedBackbone(network, choice, int8, lanes)
        self._backbones[key], self._int8_uses[key] = shared, int8.use
        return info, shared


def _sharing_key(manifest: Manifest, source: Source) -> object:
    """All that a `SharedBackbone` depends on."""
    reference, steps = manifest.backbone, manifest.preprocessing
    checkpoint = reference.sha256, (source.folder / "config.json").read_bytes()
    inputs = steps.input_size, steps.mean, steps.std
    return checkpoint, reference.is_classifier, inputs, manifest.head_kind


def _choose_decoder(steps: Preprocessing, device: torch.device, wanted: Decoder) -> Decoder:
    if wanted == "device" or (wanted == "auto" and device.type == "cuda"):
        if not (problem := why_not_on_device(steps, device)):
            return "device"
        if wanted == "device":
            raise InvalidInput(f"--decoder device cannot be used: {problem}")
        _log.warning("JPEGs are decoded on the CPU, since on the device %s", problem)
    # Tables are made with the exact decoder, so no other is certified by them.
    return "exact" if wanted == "auto" else wanted
