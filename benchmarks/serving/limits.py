"""The bare forward pass and bare decoding, with no server around them."""

import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from trustlora.engine.autotune import choose_backend, typical_mix
from trustlora.engine.backends.eager import Runner
from trustlora.engine.cache import WeightCache
from trustlora.engine.cpu import use_threads
from trustlora.engine.device_jpeg import decode_jpegs
from trustlora.engine.int8_choice import choose_int8
from trustlora.engine.lanes import Lanes
from trustlora.engine.numerical_check import NumericalCheck
from trustlora.images.decode import decode
from trustlora.lora.mix import Mix, coefficients
from trustlora.model.folder import load_model
from trustlora.model.network import pick_device
from trustlora.monitoring.metrics import Metrics
from trustlora.settings import Settings


def _rate(loops: Sequence[Callable[[], int]], seconds: float) -> float:
    """Each runs again and again on a thread of its own, and returns its number of images."""

    def repeat(once: Callable[[], int]) -> float:
        once()
        begun, images = time.perf_counter(), 0
        while time.perf_counter() - begun < seconds:
            images += once()
        return images / (time.perf_counter() - begun)

    with ThreadPoolExecutor(len(loops)) as pool:
        return sum(pool.map(repeat, loops))


class Limits:
    def __init__(self, folder: Path, files: Sequence[bytes], served: dict) -> None:
        """`served` is the reply of the service's /v1/model."""
        self._model = load_model(folder, pick_device("auto"))
        model, self._lanes = self._model, Lanes.of(self._model.network.device)
        settings = Settings(
            backend=served["backend"],
            precision=served["precision"],
            max_batch_size=served["limits"]["max_batch_size"],
        )
        parts = model, model.network, settings, self._lanes, NumericalCheck(model, model.network)
        self._choice = choose_backend(*parts)
        self._int8 = choose_int8(*parts, self._choice)
        self._mix = typical_mix(model, parts[-1])
        self._steps, self._files = self._model.manifest.preprocessing, itertools.cycle(files)
        self.on_gpu = self._model.network.device.type == "cuda"

    def forward(self, seconds: float) -> float:
        choice, network = self._choice, self._choice.runner.network
        shape = (choice.batch_size, network.size, network.size, 3)
        pixels = torch.randint(256, shape, dtype=torch.uint8, device=network.device)

        @torch.no_grad()
        def once(runner: Runner) -> int:
            use_threads(self._lanes.threads_each)
            return len(runner.merged(pixels, network.base)[0].cpu())

        def in_int8() -> int:
            use_threads(self._lanes.threads_each)
            return len(self._int8.runner.run(pixels, [self._mix] * len(pixels))[0])

        if self._int8.runner:
            return _rate([in_int8] * self._lanes.count, seconds)
        if choice.constant.graph:
            constant = choice.constant.graph.filled(network.base)
            return _rate([lambda: len(constant.run(pixels)[0])] * self._lanes.count, seconds)
        runners = [choice.runner] + [
            choice.runner.for_another_thread() for _ in range(self._lanes.count - 1)
        ]
        return _rate([partial(once, runner) for runner in runners], seconds)

    def decoding(self, seconds: float) -> float:
        steps = self._steps

        def on_device() -> int:
            files = list(itertools.islice(self._files, 64))
            return len(decode_jpegs(files, steps, self._model.network.device)[:, 0, 0].cpu())

        def on_cpu() -> int:
            steps.enlarge(steps.view(decode(next(self._files))))
            return 1

        return _rate([on_device] if self.on_gpu else [on_cpu] * self._lanes.threads, seconds)

    def together(self, forward: float, decoding: float) -> float:
        """Both take the same device's time."""
        return 1 / (1 / forward + 1 / decoding)

    @torch.no_grad()
    def switch_seconds(self) -> float:
        """To find a cached mix and put its weights in place."""
        model, network = self._model, self._choice.runner.network
        cache = WeightCache(1 << 30, Metrics())
        mixes = [
            Mix.of(model.digest, model.adapters, coefficients(alpha)) for alpha in (0.25, 0.75)
        ]
        fixed, times = network.blank(network.base.views), []
        for mix in mixes * 100:
            cache.merge_now(network, mix)
            begun = time.perf_counter()
            weights = cache.get(network, mix)
            if self.on_gpu:
                fixed.flat.copy_(weights.flat)[0].item()
            else:
                network._use(weights.views, {})
                network._use(network.base.views, {})
            times.append(time.perf_counter() - begun)
        return float(np.median(times))
