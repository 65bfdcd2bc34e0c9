"""Trains the quality benchmark's models, and keeps their outputs. A stopped run resumes."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress
from torchvision.transforms import AugMix

from benchmarks.quality.reference import ReferenceTask
from trustlora.datasets.synthetic import synthesise_outliers
from trustlora.engine.reference import ReferenceRunner
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.model.backbone import Backbone
from trustlora.model.heads import Head
from trustlora.model.network import Network, pick_device
from trustlora.model.source import hub_source
from trustlora.training.covariate import covariate_loss
from trustlora.training.loop import Batch
from trustlora.training.semantic import (
    OUTLIERS_PER_KNOWN,
    exposure_loss,
    outlier_views,
    semantic_loss,
)
from trustlora.training.stages import ADAPTER_LEARNING_RATE, ADAPTER_RANK, Trainer

EPOCHS = 2
ADAPTER_EPOCHS = 1
# The images that pass through the network for one example: AugMix's three views, and the known
# image with its outliers. Joint training shares the clean view, and spends that on more steps.
SEPARATE_COST = 3 + 1 + OUTLIERS_PER_KNOWN
JOINT_COST = 3 + OUTLIERS_PER_KNOWN

MODELS = ("base", "covariate", "semantic", "merge", "joint")
VARIANTS = ("synthetic-outliers", "augmix-severity-7", "rank-1", "learning-rate-quarter")
"""The merge with one setting changed. They are run on calibration images only."""


class Run:
    """One seed."""

    def __init__(
        self, reference: ReferenceTask, backbone: str, size: int, seed: int, work: Path
    ) -> None:
        self._reference = reference
        self._work = work / f"seed-{seed}"
        self._work.mkdir(parents=True, exist_ok=True)
        body = Backbone(hub_source(backbone))
        width = body(torch.zeros(1, 3, size, size)).shape[1]
        preprocessing = body.reference_preprocessing().at_size(size, 32)
        network = Network(body, Head(width, 10), preprocessing)
        self.network = network.to(pick_device("auto"))
        # Each stage adds its own small number to the seed.
        progress = Progress(disable=True)
        self._trainer = Trainer(network, reference.training, 10 * seed, self._work, progress)
        self._trainer.base(EPOCHS)

    def measure(self, names: Iterable[str]) -> None:
        for name in names:
            path = self._work / f"{name}.npz"
            if not path.exists():
                print(f"{self._work.name}: {name}", flush=True)
                np.savez(path.with_name("unfinished.npz"), **self._outputs(name))
                path.with_name("unfinished.npz").replace(path)

    def _outputs(self, name: str) -> dict[str, np.ndarray]:
        adapters = {str(number): adapter for number, adapter in enumerate(self._adapters(name))}
        mix = Mix.of("", adapters, {number: 1 / len(adapters) for number in adapters})
        backend = ReferenceRunner(self.network)
        arrays = {}
        for kind, images in self._reference.sets.items():
            is_wanted = kind.startswith("calibration") or name in MODELS
            if not is_wanted or (kind == "bank" and name != "base"):
                continue
            pieces = np.array_split(np.arange(len(images)), len(images) // 100)
            batch = self.network.preprocessing.batch
            outputs = [backend.run(mix, batch(images.take(rows))) for rows in pieces]
            logits, features = map(np.concatenate, zip(*outputs, strict=True))
            arrays[f"{kind}.logits"], arrays[f"{kind}.features"] = logits, features
            arrays[f"{kind}.labels"] = images.labels
        return arrays

    def _adapters(self, name: str) -> list[Adapter]:
        covariate, semantic = self._covariate, self._semantic
        match name:
            case "base":
                return []
            case "covariate":
                return [covariate()]
            case "semantic":
                return [semantic()]
            case "merge":
                return [covariate(), semantic()]
            case "joint":
                epochs = ADAPTER_EPOCHS * SEPARATE_COST / JOINT_COST
                loss = self._joint_loss
                return [
                    self._trainer.adapter(
                        name, 4, loss, epochs, 2 * ADAPTER_RANK, ADAPTER_LEARNING_RATE
                    )
                ]
            case "synthetic-outliers":
                return [covariate(), semantic(name, synthetic=True)]
            case "augmix-severity-7":
                return [covariate(name, severity=7), semantic()]
            case "rank-1":
                return [train(name, rank=1) for train in (covariate, semantic)]
            case "learning-rate-quarter":
                return [
                    train(name, rate=ADAPTER_LEARNING_RATE / 4) for train in (covariate, semantic)
                ]
        raise ValueError(name)

    def _covariate(
        self,
        variant: str = "",
        severity: int = 3,
        rank: int = ADAPTER_RANK,
        rate: float = ADAPTER_LEARNING_RATE,
    ) -> Adapter:
        loss = partial(covariate_loss, self.network, augmix=AugMix(severity, all_ops=False))
        return self._trainer.adapter(f"covariate{variant}", 1, loss, ADAPTER_EPOCHS, rank, rate)

    def _semantic(
        self,
        variant: str = "",
        synthetic: bool = False,
        rank: int = ADAPTER_RANK,
        rate: float = ADAPTER_LEARNING_RATE,
    ) -> Adapter:
        outliers, seed = self._reference.outliers, self._trainer.seed
        if synthetic:
            outliers = synthesise_outliers(self._reference.training, len(outliers), seed)
        loss = partial(semantic_loss, self.network, outliers, seed + 3)
        return self._trainer.adapter(f"semantic{variant}", 2, loss, ADAPTER_EPOCHS, rank, rate)

    def _joint_loss(self, batch: Batch) -> torch.Tensor:
        network = self.network
        views = outlier_views(self._reference.outliers, self._trainer.seed + 3, batch)
        logits = network(network.preprocessing.batch(views))[0]
        consistency = covariate_loss(network, batch, AugMix(3, all_ops=False))
        return consistency + exposure_loss(logits)
