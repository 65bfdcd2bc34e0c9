"""From folders of images to a model folder: train, calibrate, save."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from rich.progress import Progress
from torch import nn

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.tables import make_table, run_held_out, standard_mixes
from trustlora.decision.table import Table
from trustlora.engine.torch_backend import TorchBackend
from trustlora.errors import Conflict, InvalidInput
from trustlora.images.preprocess import Preprocessing
from trustlora.images.views import ViewFile
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.model.backbone import Backbone
from trustlora.model.folder import Model, base_digest, save_model
from trustlora.model.manifest import MANIFEST_FILE, BackboneReference, Manifest
from trustlora.model.network import Network, pick_device
from trustlora.model.source import hub_source, local_source
from trustlora.monitoring.metrics import Metrics
from trustlora.training.checkpoints import Checkpoints
from trustlora.training.data import Reader, native_size
from trustlora.training.options import FitOptions
from trustlora.training.splits import Splits, list_files, make_splits
from trustlora.training.stages import train_adapters, train_base

Say = Callable[[str], None]


def fit(options: FitOptions, progress: Progress, say: Say) -> Model:
    _check_destination(options)
    listing = list_files(options)
    device = pick_device(options.device)
    is_local = Path(options.backbone).is_dir()
    source = local_source(Path(options.backbone)) if is_local else hub_source(options.backbone)
    reference = BackboneReference(
        name=source.name, revision=source.revision, sha256=source.digest()
    )
    backbone = Backbone(source)
    preprocessing = backbone.reference_preprocessing().at_size(
        options.image_size, native_size([path for path, _ in listing.data])
    )
    network = _new_network(backbone, preprocessing, len(listing.labels)).to(device)
    checkpoints = Checkpoints(options.out)
    checkpoints.folder.parent.mkdir(parents=True, exist_ok=True)

    with closing(ViewFile(preprocessing.view_size, checkpoints.folder.parent)) as views:
        reader = Reader(preprocessing, views, progress)
        try:
            splits = make_splits(listing, reader, options)
        finally:
            _report_skipped(reader, say)
        record = _record(options, splits)
        say(_describe(splits, len(listing.labels), preprocessing, device))
        recipe = {"images": reader.digest, "backbone": reference.sha256, **record}
        if checkpoints.claim(recipe | {"image_size": options.image_size}):
            say(f"Resuming from {checkpoints.folder}.")

        where = (options.seed, checkpoints.folder, progress)
        task_delta = train_base(network, splits.training, options.epochs, *where)
        adapters = train_adapters(
            network, splits.training, splits.outliers, options.adapter_epochs, *where
        )
        digest = base_digest(reference.sha256, task_delta, network.head, preprocessing)
        tables = _calibrate(network, digest, adapters, splits.held_out, options, progress)

    adapters_out = (options.adapters_out or options.out / "adapters").resolve()
    adapters_path = Path(os.path.relpath(adapters_out, options.out.resolve()))
    manifest = Manifest(
        backbone=reference,
        labels=listing.labels,
        preprocessing=preprocessing,
        head="head.safetensors",
        task_delta="task",
        adapters={name: (adapters_path / name).as_posix() for name in adapters},
        tables=[f"tables/{name}.safetensors" for name in tables],
        defaults=options.defaults,
        training=record,
    )
    model = Model(manifest, network, digest, adapters, {t.mix: t for t in tables.values()})
    save_model(options.out, model, task_delta)
    checkpoints.discard()
    return model


def _check_destination(options: FitOptions) -> None:
    # A run that was stopped while saving has left files of its own, but no manifest.
    is_ours = Checkpoints(options.out).started and not (options.out / MANIFEST_FILE).exists()
    for folder in filter(None, (options.out, options.adapters_out)):
        if folder.exists() and not folder.is_dir():
            raise InvalidInput(f"{folder} is a file. Name a folder to write to.")
        if folder.exists() and any(folder.iterdir()) and not (options.overwrite or is_ours):
            raise Conflict(f"{folder} is not empty. Pick another folder, or pass --overwrite.")


def _new_network(backbone: Backbone, preprocessing: Preprocessing, classes: int) -> Network:
    size = preprocessing.input_size
    try:
        with torch.no_grad():
            width = backbone(torch.zeros(1, 3, size, size)).shape[1]
    except (AssertionError, AttributeError, RuntimeError, ValueError) as error:
        own_size = backbone.reference_preprocessing().input_size
        raise InvalidInput(
            f"The backbone {backbone.source.name} does not run at {size} px ({error}). "
            f"Its own --image-size is {own_size}."
        ) from error
    return Network(backbone, nn.Linear(width, classes), preprocessing)


def _calibrate(
    network: Network,
    digest: str,
    adapters: dict[str, Adapter],
    held_out: HeldOut,
    options: FitOptions,
    progress: Progress,
) -> dict[str, Table]:
    backend = TorchBackend(network, cache_bytes=1, metrics=Metrics())
    checkpoints = Checkpoints(options.out)
    traffic = options.defaults.traffic.mixture()
    tables: dict[str, Table] = {}
    for name, chosen in standard_mixes(options.alpha_step).items():
        # The first mix is the default α, which most tenants stay on.
        images = held_out.first(options.table_share) if tables else held_out
        mix = Mix.of(digest, adapters, chosen)
        bar = progress.add_task(f"Calibrating {name}", total=len(images))
        run = partial(run_held_out, backend, mix, images, partial(progress.advance, bar))
        outputs = checkpoints.outputs(f"{mix.id}-{len(images)}", run)
        tables[name] = make_table(mix, chosen, images, outputs, traffic)
        progress.update(bar, completed=len(images))
    return tables


def _record(options: FitOptions, splits: Splits) -> dict[str, int | float]:
    return {
        "seed": options.seed,
        "epochs": options.epochs,
        "adapter_epochs": options.adapter_epochs,
        "training_images": len(splits.training),
        "outlier_images": len(splits.outliers),
        "calibration_images": len(splits.held_out.known),
        "unknown_images": len(splits.held_out.unknown),
    }


def _report_skipped(reader: Reader, say: Say) -> None:
    for path, reason in reader.unreadable:
        say(f"Skipped {path}: {reason}")
    if reader.duplicates:
        say(f"Skipped {reader.duplicates:,} exact copies of other images.")


def _describe(
    splits: Splits, classes: int, preprocessing: Preprocessing, device: torch.device
) -> str:
    return (
        f"{classes} classes, seen at {preprocessing.view_size} px, on {device.type}.\n"
        f"Training on {len(splits.training):,} images and {len(splits.outliers):,} outliers.\n"
        f"Calibrating on {len(splits.held_out.known):,} images, a corrupted copy of each, and "
        f"{len(splits.held_out.unknown):,} of unknown classes."
    )
