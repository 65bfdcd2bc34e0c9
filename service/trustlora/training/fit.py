"""From labelled images to a model folder: split, train, calibrate, save."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from rich.progress import Progress

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.offline import OfflineRunner
from trustlora.calibration.saving import remove_abandoned, remove_calibration, save_calibration
from trustlora.calibration.tables import BASE_ALONE, standard_mixes
from trustlora.datasets.reader import Reader, examples_digest
from trustlora.datasets.views import Examples, ViewFile
from trustlora.decision.scorer import Scorer
from trustlora.decision.scores import ScoreName
from trustlora.decision.table import Table
from trustlora.engine.cpu import keep_freed_memory
from trustlora.errors import InvalidModel
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix
from trustlora.model.fingerprints import Fingerprints
from trustlora.model.folder import Model, save_weights
from trustlora.model.manifest import (
    MANIFEST_FILE,
    PREVIOUS_MANIFEST_FILE,
    Manifest,
    read_manifest,
    write_manifest,
)
from trustlora.training.checkpoints import Checkpoints
from trustlora.training.destination import check_free
from trustlora.training.forecast import NAMES_ALONE, describe_splits, describe_time
from trustlora.training.gains import describe_gains
from trustlora.training.inputs import Inputs, list_inputs
from trustlora.training.methods import TrainingResult, method_for
from trustlora.training.options import FitOptions
from trustlora.training.sample import SAMPLE_FILE, write_sample
from trustlora.training.splits import Splits, make_splits
from trustlora.training.start import Start, start_network

_Record = dict[str, int | float | str]


def fit(options: FitOptions, progress: Progress, say: Callable[[str], None]) -> Model | None:
    """Trains, calibrates and saves a model. Returns it, or None for a dry run."""
    _check_destination(options)
    keep_freed_memory()
    inputs = list_inputs(options, say)
    start = start_network(options, inputs, say)
    method = method_for(options, start)
    if options.has_names_alone:
        say(NAMES_ALONE)
        return None if options.dry_run else _from_names(options, inputs, start)
    network, preprocessing = start.network, start.network.preprocessing
    checkpoints = Checkpoints(options.out)
    checkpoints.folder.parent.mkdir(parents=True, exist_ok=True)

    with closing(ViewFile.temporary(preprocessing.view_size, checkpoints.folder.parent)) as views:
        reader = Reader(preprocessing, views, progress, say)
        splits = make_splits(inputs, start, reader, options, say)
        work = method.plan(splits)
        mixes = BASE_ALONE if options.no_adapters else standard_mixes(options.alpha_step)
        say(describe_splits(start, splits, options))
        whole_tables = 1 + (len(mixes) - options.no_adapters) * options.table_share
        say(describe_time(network, work, whole_tables * len(splits.held_out)))
        if options.dry_run:
            return None
        if checkpoints.claim(_recipe(options, start, splits)):
            say(f"Resuming from {checkpoints.folder}.")

        learnt = method.train(splits, checkpoints.folder, progress, say)
        model = _model(options, inputs, start, learnt, method.score, _record(options, splits))
        runner = OfflineRunner(network, progress, checkpoints.outputs)
        tables = runner.tables(
            model,
            model.adapters,
            mixes,
            splits.held_out,
            options.table_share,
            keeps_images=not options.no_images,
            defers_trust=options.quick,
            more=learnt.scorer_rows,
        )
        if model.adapters:
            fewer = splits.held_out.first(options.table_share)
            (base,) = runner.tables(model, {}, BASE_ALONE, fewer, defers_trust=True).values()
            say(describe_gains(base, tables["alpha-0.00"], tables["alpha-1.00"]))
        fingerprints = Fingerprints(
            trained=reader.fingerprints(splits.tainted),
            calibrated=reader.fingerprints(splits.held_out.known + splits.held_out.unknown),
        )
        images = None if options.no_images else splits.held_out
        checkpoints.begin_saving(*_destinations(options))
        sample = None if options.no_images else splits.training
        model = _save(model, tables, images, fingerprints, sample, options.seed)
    checkpoints.discard()
    return model


def _from_names(options: FitOptions, inputs: Inputs, start: Start) -> Model:
    # Of the scores, only MSP means something with no images: it is a probability's log-odds.
    model = _model(options, inputs, start, TrainingResult(), "msp", {"method": options.method})
    head = model.network.head
    scorer = Scorer.unfitted(head.out_features, head.in_features, head.score_names)
    tables = dict.fromkeys(BASE_ALONE, Table.empty(Mix.of(model.digest, {}, {}).id, scorer))
    return _save(model, tables, None, Fingerprints())


def _destinations(options: FitOptions) -> list[Path]:
    return list(filter(None, (options.out, options.adapters_out)))


def _check_destination(options: FitOptions) -> None:
    # A run that was stopped while saving has left files of its own, but no manifest.
    checkpoints, is_model = Checkpoints(options.out), (options.out / MANIFEST_FILE).exists()
    for folder in _destinations(options):
        is_ours = checkpoints.was_saving(folder) and not is_model
        check_free(folder, may_replace=options.overwrite or is_ours)


def _save(
    model: Model,
    tables: Mapping[str, Table],
    images: HeldOut | None,
    fingerprints: Fingerprints,
    training: Examples | None = None,
    seed: int = 0,
) -> Model:
    _clear(model.folder)
    save_weights(model)
    manifest = model.manifest
    if training:
        write_sample(model.folder / SAMPLE_FILE, training, seed)
        manifest = manifest.model_copy(update={"training_sample": SAMPLE_FILE})
    manifest = save_calibration(model.folder, manifest, tables, images, fingerprints)
    write_manifest(model.folder, manifest)
    return replace(model, manifest=manifest, tables={t.mix: t for t in tables.values()})


def _clear(out: Path) -> None:
    """Empties a model folder of its manifests and calibrations.

    The manifest goes first and comes back last, so a half-written folder is never a model.
    """
    earlier = []
    for name in (MANIFEST_FILE, PREVIOUS_MANIFEST_FILE):
        with suppress(InvalidModel):
            earlier.append(read_manifest(out, name))
        (out / name).unlink(missing_ok=True)
    for manifest in earlier:
        remove_calibration(out, manifest)
    remove_abandoned(out)
    out.mkdir(parents=True, exist_ok=True)


def _model(
    options: FitOptions,
    inputs: Inputs,
    start: Start,
    learnt: TrainingResult,
    score: ScoreName,
    record: _Record,
) -> Model:
    """The model without its calibration, which is added as that is saved."""
    network, delta = start.network, learnt.task_delta or Adapter({})
    adapters_out = (options.adapters_out or options.out / "adapters").resolve()
    adapters_path = Path(os.path.relpath(adapters_out, options.out.resolve()))
    manifest = Manifest.model_construct(
        backbone=start.reference,
        labels=start.labels,
        unknown_classes=inputs.unknown_classes,
        preprocessing=network.preprocessing,
        head="head.safetensors",
        head_kind=network.head.kind,
        task_delta="task" if learnt.task_delta else None,
        adapters={name: (adapters_path / name).as_posix() for name in learnt.adapters},
        tables=[],
        defaults=options.defaults.model_copy(update={"score": score}),
        training={**record, **learnt.record},
    )
    return Model.unsaved(options.out, manifest, network, delta, learnt.adapters)


def _recipe(options: FitOptions, start: Start, splits: Splits) -> dict[str, object]:
    return {
        **_record(options, splits),
        "images": examples_digest(splits.training, splits.outliers) + splits.held_out.digest(),
        "backbone": start.reference.sha256,
        "head": start.reference.is_classifier,
        # A prompt reads the names. None is for the sake of an earlier release's run.
        "labels": start.labels if options.uses_prompt else None,
        "image_size": start.network.preprocessing.input_size,
    }


def _record(options: FitOptions, splits: Splits) -> _Record:
    own: _Record = {} if options.method == "trustlora" else {"method": options.method}
    if options.method == "sagd":
        own["epsilon"] = options.epsilon
    if not options.no_adapters:
        own["recipe"] = options.recipe
    return own | {
        "seed": options.seed,
        "epochs": 0 if options.quick else options.epochs,
        "adapter_epochs": 0 if options.no_adapters else options.adapter_epochs,
        "training_images": len(splits.training),
        "outlier_images": len(splits.outliers),
        "calibration_images": len(splits.held_out.known),
        "unknown_images": len(splits.held_out.unknown),
    }
