"""`trustlora adapt`: one more adapter for a model that already exists."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from rich.progress import Progress

from trustlora.calibration.new_images import list_new_images, read_new_images
from trustlora.datasets.duplicates import fingerprint
from trustlora.datasets.reader import Reader, examples_digest
from trustlora.datasets.synthetic import synthesise_outliers
from trustlora.datasets.views import Examples, ViewFile
from trustlora.lora.peft_files import write_adapter
from trustlora.model.fingerprints import read_fingerprints
from trustlora.model.folder import load_model
from trustlora.model.manifest import read_manifest
from trustlora.model.network import Network, pick_device
from trustlora.settings import Device
from trustlora.training.checkpoints import Checkpoints
from trustlora.training.destination import check_free_for_adapter
from trustlora.training.loop import Loss
from trustlora.training.options import Recipe
from trustlora.training.semantic import semantic_loss
from trustlora.training.splits import MOST_SYNTHETIC
from trustlora.training.stages import (
    ADAPTER_LEARNING_RATE,
    ADAPTER_RANK,
    DAMAGE_RANK,
    TASK_LEARNING_RATE,
    TASK_RANK,
    Trainer,
)
from trustlora.training.task import task_loss


class AdaptOptions(BaseModel):
    """The validated options of `trustlora adapt`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: Path
    data: Path
    out: Path
    objective: Literal["task", "covariate", "semantic"]
    recipe: Recipe | None
    outliers: Path | None
    unknown_class: list[str]
    epochs: float = Field(gt=0)
    rank: int | None = Field(ge=1, le=256)
    seed: int
    device: Device
    overwrite: bool

    @model_validator(mode="after")
    def _no_option_is_idle(self) -> Self:
        if self.outliers and self.objective != "semantic":
            raise ValueError("--outliers goes with --objective semantic alone")
        if self.recipe and self.objective != "covariate":
            raise ValueError("--recipe goes with --objective covariate alone")
        return self


def adapt(options: AdaptOptions, progress: Progress, say: Callable[[str], None]) -> None:
    manifest, checkpoints = read_manifest(options.model), Checkpoints(options.out)
    may_replace = options.overwrite or checkpoints.was_saving(options.out)
    check_free_for_adapter(options.out, options.model, manifest, may_replace=may_replace)
    listed = list_new_images(
        manifest, options.data, options.outliers, options.unknown_class, "train", say
    )
    model = load_model(options.model, pick_device(options.device))
    with closing(ViewFile.temporary(manifest.preprocessing.view_size)) as views:
        reader = Reader(manifest.preprocessing, views, progress, say)
        # A table for a mix that had trained on them would certify nothing.
        seen = read_fingerprints(model).calibrated
        known, outliers = read_new_images(listed, reader, seen, "calibrated", say)
        images = examples_digest(known, outliers)
        # From the images too, so that adapters for different sources get different projections.
        seed = (options.seed + int(images[:7], 16)) % 2**31
        is_task = options.objective == "task"
        is_damage = options.objective == "covariate" and options.recipe != "paper"
        rank = options.rank or (
            TASK_RANK if is_task else DAMAGE_RANK if is_damage else ADAPTER_RANK
        )
        recipe = options.model_dump(include={"objective", "epochs", "seed"})
        recipe |= {"recipe": "default" if is_damage else None}
        if checkpoints.claim(recipe | {"rank": rank, "images": images, "model": model.digest}):
            say(f"Resuming from {checkpoints.folder}.")
        say(f"Training a {options.objective} adapter of rank {rank} on {len(known):,} images.")
        trainer = Trainer(model.network, known, seed, checkpoints.folder, progress)
        if options.objective == "covariate":
            adapter = trainer.covariate(0, options.epochs, options.recipe or "default", rank)
        else:
            loss = _loss(model.network, options, known, outliers, seed, say)
            rate = TASK_LEARNING_RATE if is_task else ADAPTER_LEARNING_RATE
            sizes = options.epochs, rank, rate
            adapter = trainer.adapter(options.objective, 0, loss, *sizes, train_a=is_task)
        used = known + outliers if options.objective == "semantic" else known
        adapter = replace(adapter, trained_on=frozenset(map(fingerprint, used)))
    checkpoints.begin_saving(options.out)
    write_adapter(options.out, adapter, model.layers, manifest.backbone.name)
    checkpoints.discard()


def _loss(
    network: Network,
    options: AdaptOptions,
    known: Examples,
    outliers: Examples,
    seed: int,
    say: Callable[[str], None],
) -> Loss:
    if options.objective == "task":
        return partial(task_loss, network)
    if not len(outliers):
        say("With no --outliers, it learns to reject synthetic ones.")
        outliers = synthesise_outliers(known, min(len(known), MOST_SYNTHETIC), seed)
    return partial(semantic_loss, network, outliers, seed + 3)
