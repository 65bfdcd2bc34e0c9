"""From labelled images to a model folder: split, train, calibrate, save."""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from rich.progress import Progress

from trustlora.calibration.runner import Runner
from trustlora.calibration.saving import remove_abandoned, remove_calibration, save_calibration
from trustlora.calibration.tables import BASE_ALONE, standard_mixes
from trustlora.errors import Conflict, InvalidInput, InvalidModel
from trustlora.images.reader import Reader, examples_digest
from trustlora.images.views import ViewFile
from trustlora.lora.adapter import Adapter
from trustlora.model.fingerprints import Fingerprints
from trustlora.model.folder import Model, base_digest, save_weights
from trustlora.model.manifest import (
    MANIFEST_FILE,
    PREVIOUS_MANIFEST_FILE,
    Manifest,
    read_manifest,
    write_manifest,
)
from trustlora.training.checkpoints import Checkpoints
from trustlora.training.forecast import describe_splits, describe_time
from trustlora.training.inputs import Inputs, list_inputs
from trustlora.training.options import FitOptions
from trustlora.training.splits import Splits, make_splits
from trustlora.training.stages import Trainer
from trustlora.training.start import Start, start_network


def fit(options: FitOptions, progress: Progress, say: Callable[[str], None]) -> Model | None:
    """None for a dry run."""
    _check_destination(options)
    inputs = list_inputs(options, say)
    start = start_network(options, inputs, say)
    network, preprocessing = start.network, start.network.preprocessing
    checkpoints = Checkpoints(options.out)
    checkpoints.folder.parent.mkdir(parents=True, exist_ok=True)

    with closing(ViewFile.temporary(preprocessing.view_size, checkpoints.folder.parent)) as views:
        reader = Reader(preprocessing, views, progress, say)
        splits = make_splits(inputs, start, reader, options, say)
        mixes = BASE_ALONE if options.no_adapters else standard_mixes(options.alpha_step)
        say(describe_splits(start, splits, options))
        say(describe_time(start, splits, options, len(mixes)))
        if options.dry_run:
            return None
        if checkpoints.claim(_recipe(options, start, splits)):
            say(f"Resuming from {checkpoints.folder}.")

        trainer = Trainer(network, splits.training, options.seed, checkpoints.folder, progress)
        task_delta = Adapter({}) if start.reference.is_classifier else trainer.base(options.epochs)
        adapters = {}
        if not options.no_adapters:
            adapters = trainer.adapters(splits.outliers, options.adapter_epochs)
        digest = base_digest(start.reference.sha256, task_delta, network.head, preprocessing)
        manifest = _manifest(options, inputs, start, splits, list(adapters))
        model = Model(options.out, manifest, network, digest, adapters, {})
        runner = Runner(network, progress, checkpoints.outputs)
        tables = runner.tables(
            model,
            adapters,
            mixes,
            splits.held_out,
            options.table_share,
            keeps_images=not options.no_images,
        )

        fingerprints = Fingerprints(
            trained=reader.fingerprints(splits.tainted),
            calibrated=reader.fingerprints(splits.held_out.known + splits.held_out.unknown),
        )
        _clear(options.out)
        save_weights(model, task_delta)
        images = None if options.no_images else splits.held_out
        manifest = save_calibration(options.out, manifest, tables, images, fingerprints)
        write_manifest(options.out, manifest)
    checkpoints.discard()
    return replace(model, manifest=manifest, tables={t.mix: t for t in tables.values()})


def _check_destination(options: FitOptions) -> None:
    # A run that was stopped while saving has left files of its own, but no manifest.
    is_ours = Checkpoints(options.out).started and not (options.out / MANIFEST_FILE).exists()
    for folder in filter(None, (options.out, options.adapters_out)):
        if folder.exists() and not folder.is_dir():
            raise InvalidInput(f"{folder} is a file. Name a folder to write to.")
        if folder.exists() and any(folder.iterdir()) and not (options.overwrite or is_ours):
            raise Conflict(f"{folder} is not empty. Pick another folder, or pass --overwrite.")


def _clear(out: Path) -> None:
    """The manifest goes first and comes back last, so a half-written folder is never a model."""
    earlier = []
    for name in (MANIFEST_FILE, PREVIOUS_MANIFEST_FILE):
        with suppress(InvalidModel):
            earlier.append(read_manifest(out, name))
        (out / name).unlink(missing_ok=True)
    for manifest in earlier:
        remove_calibration(out, manifest)
    remove_abandoned(out)
    out.mkdir(parents=True, exist_ok=True)


def _manifest(
    options: FitOptions, inputs: Inputs, start: Start, splits: Splits, adapters: list[str]
) -> Manifest:
    """Without its calibration, which is added as that is saved."""
    adapters_out = (options.adapters_out or options.out / "adapters").resolve()
    adapters_path = Path(os.path.relpath(adapters_out, options.out.resolve()))
    return Manifest.model_construct(
        backbone=start.reference,
        labels=start.labels,
        unknown_classes=inputs.unknown_classes,
        preprocessing=start.network.preprocessing,
        head="head.safetensors",
        task_delta=None if start.reference.is_classifier else "task",
        adapters={name: (adapters_path / name).as_posix() for name in adapters},
        tables=[],
        defaults=options.defaults,
        training=_record(options, splits),
    )


def _recipe(options: FitOptions, start: Start, splits: Splits) -> dict[str, object]:
    return _record(options, splits) | {
        "images": examples_digest(splits.training, splits.outliers) + splits.held_out.digest(),
        "backbone": start.reference.sha256,
        "head": start.reference.is_classifier,
        "image_size": start.network.preprocessing.input_size,
    }


def _record(options: FitOptions, splits: Splits) -> dict[str, int | float]:
    return {
        "seed": options.seed,
        "epochs": options.epochs,
        "adapter_epochs": 0 if options.no_adapters else options.adapter_epochs,
        "training_images": len(splits.training),
        "outlier_images": len(splits.outliers),
        "calibration_images": len(splits.held_out.known),
        "unknown_images": len(splits.held_out.unknown),
    }
