"""Makes a model's next version from reviewed pictures, and can add classes to it.

The reviewed pictures teach the head and the scorer, and none is kept in the new folder.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress

from trustlora.calibration.held_out import FEWEST_IMAGES, HeldOut
from trustlora.calibration.held_out_file import open_model_images
from trustlora.calibration.offline import OfflineRunner
from trustlora.calibration.saving import save_calibration
from trustlora.calibration.tables import Outputs, ScorerRows, make_table
from trustlora.datasets.entries import Entry, fold, usual_spellings
from trustlora.datasets.listing import match_labels
from trustlora.datasets.reader import Reader
from trustlora.datasets.synthetic import synthesise_outliers
from trustlora.datasets.views import UNKNOWN, Examples, ViewFile
from trustlora.decision.arrays import Floats, Integers
from trustlora.decision.scorer import compute_score
from trustlora.decision.signals import unit
from trustlora.decision.table import Table
from trustlora.decision.traffic import Kind
from trustlora.errors import InvalidInput, some
from trustlora.lora.adapter import Adapter, weighted_factors
from trustlora.lora.mix import Mix
from trustlora.model.fingerprints import read_fingerprints
from trustlora.model.folder import Model, save_weights
from trustlora.model.heads import NeighbourHead, TextHead
from trustlora.model.manifest import write_manifest
from trustlora.training.refit import FOLDS, Linear, Refit, refit, stand_ins
from trustlora.training.sample import SAMPLE_FILE, read_sample
from trustlora.training.stages import Trainer
from trustlora.training.task import some_of_each_class

FEWEST_OF_A_NEW_CLASS = 5

_SEED = 0
_EARLIER_IMAGES, _FEWEST_EARLIER = 300, 5
_IMAGES_FOR_A_TABLE = 100
_EPOCHS, _ADAPTER_EPOCHS = 2, 1


class Improver:
    """One run of `improve`. It changes the parent's network in place."""

    def __init__(self, parent: Model, progress: Progress, say: Callable[[str], None]) -> None:
        self._parent = parent
        self._network = parent.network
        self._progress = progress
        self._say = say

    def run(
        self,
        entries: Sequence[Entry],
        images: Sequence[int],
        mixes: Sequence[dict[str, float]],
        out: Path,
        *,
        quick: bool,
    ) -> None:
        """Writes the new version to `out`, with a table for each of `mixes`.

        An entry with no label is of none of the classes. `images` are the service's ids of them.
        """
        parent, steps = self._parent, self._network.preprocessing
        with ExitStack() as stack:
            views = stack.enter_context(closing(ViewFile.temporary(steps.view_size, out.parent)))
            if own := open_model_images(parent):
                stack.callback(own.known.file.close)
            labels, seen = self._labels(entries), read_fingerprints(parent)
            reader = Reader(steps, views, self._progress, lambda _: None)
            numbers = match_labels({entry.label for entry in entries}, labels)
            (reviewed,) = reader.read({"reviewed pictures": entries}, numbers).values()
            reviewed = reader.without(reviewed, seen.calibrated)
            reviewed = own.apart(reviewed) if own else reviewed  # Those must stay unseen.
            if (count := np.count_nonzero(reviewed.labels != UNKNOWN)) < FEWEST_IMAGES:
                raise InvalidInput(
                    f"Only {count} labelled pictures of a class may train, and it takes "
                    f"{FEWEST_IMAGES}. Label more rejected ones: most audited ones are kept to "
                    "certify."
                )
            trained = [seen.trained, reader.fingerprints(reviewed), np.array(images, np.int64)]
            held_out = self._held_out(own, reviewed, labels)
            sample = read_sample(parent, views)
            outputs, head = self._fit_head(sample, reviewed, labels, mixes[0])

            task_delta, adapters, fitted = parent.task_delta, parent.adapters, reviewed
            if not quick:
                # The scorer needs pictures whose features the training has not shaped.
                fitted = reviewed.take((_folds(reviewed) == 0) | (reviewed.labels == UNKNOWN))
                training = sample + reviewed.apart_from(fitted)
                task_delta, adapters = self._train(training, labels, out.parent)
            record = {"improved": "quick" if quick else "full", "reviewed_images": len(reviewed)}
            changes = {
                "labels": labels,
                "unknown_classes": sorted(_without(parent.manifest.unknown_classes, labels)),
                "task_delta": "task" if task_delta.factors else None,
                "training_sample": SAMPLE_FILE if len(sample) else None,
                "training": parent.manifest.training | record,
            }
            manifest = parent.manifest.model_copy(update=changes)
            model = Model.unsaved(out, manifest, self._network, task_delta, adapters)
            model = replace(model, tables={"": self._parents_table(outputs[1], reviewed, labels)})
            tables = {}
            for number, chosen in enumerate(mixes):
                known = outputs if quick and not number else None
                rows = self._scorer_rows(model, chosen, fitted, head if quick else None, known)
                tables[f"mix-{number}"] = self._table(model, chosen, held_out, rows, bool(own))

            out.mkdir()
            save_weights(model)
            if parent.manifest.training_sample:
                shutil.copyfile(parent.folder / parent.manifest.training_sample, out / SAMPLE_FILE)
            seen = replace(seen, trained=np.unique(np.concatenate(trained)))
            write_manifest(out, save_calibration(out, manifest, tables, own and held_out, seen))

    def _labels(self, entries: Sequence[Entry]) -> list[str]:
        """The parent's labels, which keep their numbers, and then the new classes."""
        labels, names = self._parent.manifest.labels, [e.label for e in entries if e.label]
        usual = usual_spellings(names)
        counts = Counter(usual[name] for name in _without(names, labels))
        added = sorted(name for name, count in counts.items() if count >= FEWEST_OF_A_NEW_CLASS)
        if added:
            self._say(f"Added the class {some([f'{n} ({counts[n]} pictures)' for n in added])}.")
        if scarce := sorted(counts.keys() - set(added)):
            self._say(
                f"Left {some(scarce)} as unknown: a new class takes {FEWEST_OF_A_NEW_CLASS} "
                "pictures that may train."
            )
        return labels + added

    def _held_out(self, own: HeldOut | None, reviewed: Examples, labels: list[str]) -> HeldOut:
        none = reviewed.take(np.arange(0))
        if own is None:
            self._say("The model keeps no calibration images, so its own tables only estimate.")
            most = max(_IMAGES_FOR_A_TABLE // len(np.unique(reviewed.labels)), FEWEST_IMAGES)
            known = some_of_each_class(reviewed.take(reviewed.labels != UNKNOWN), most, _SEED)
            return HeldOut.arrange(known, none, _SEED, real=False, unseen=False)
        unknown_classes = self._parent.manifest.unknown_classes
        if _without(unknown_classes, labels) == unknown_classes:
            return own
        self._say("Its unknown-class images held a class that is now known, so they are set aside.")
        # Roles must not be dealt again, or images that were looked at would come to certify.
        file = reviewed.file
        known = replace(own.known, file=file, indices=np.array(list(map(file.append, own.known))))
        fresh = HeldOut.arrange(known, none, _SEED, real=False, unseen=own.unseen)
        return replace(fresh, known=known, known_roles=own.known_roles, is_small=own.is_small)

    def _fit_head(
        self, sample: Examples, reviewed: Examples, labels: list[str], chosen: dict[str, float]
    ) -> tuple[Outputs, Refit]:
        """Gives the network its new head. Returns the reviewed pictures' earlier outputs too."""
        parent, old = self._parent, self._network.head
        most = max(_EARLIER_IMAGES // old.out_features, _FEWEST_EARLIER)
        both = reviewed + some_of_each_class(sample, most, _SEED)
        mix, runner = Mix.of(parent.digest, parent.adapters, chosen), self._runner()
        outputs = runner.run("Learning from the labels", mix, both, len(both))
        known = both.labels != UNKNOWN
        features, numbers = self._head_inputs(outputs[1][known]), both.labels[known]
        start = Linear(*(own.detach().double().cpu().numpy() for own in (old.weight, old.bias)))
        start, means = start.with_classes(len(labels)), self._parents_means(len(labels))
        made, made_labels = stand_ins(start, means, features, numbers, _SEED)
        folds = np.append(_folds(both)[known], np.full(len(made), -1))
        head = refit(start, np.vstack([features, made]), np.append(numbers, made_labels), folds)

        tensors = {name: tensor.cpu() for name, tensor in old.state_dict().items()}
        tensors |= {name: torch.tensor(own).float() for name, own in vars(head.head).items()}
        if isinstance(old, NeighbourHead):
            more = unit(outputs[1][: len(reviewed)][reviewed.labels != UNKNOWN])
            tensors["bank"] = torch.cat([tensors["bank"], torch.tensor(more).float()])
        self._network.head = type(old).of(tensors).requires_grad_(False).to(self._network.device)
        return tuple(own[: len(reviewed)] for own in outputs), head

    def _train(
        self, training: Examples, labels: list[str], work: Path
    ) -> tuple[Adapter, dict[str, Adapter]]:
        """Trains the base further, and then its adapters anew."""
        if absent := [name for n, name in enumerate(labels) if n not in training.labels]:
            raise InvalidInput(
                f"No training picture of {some(absent)} is left, and a full improve needs some of "
                "each class. Label some, or use a quick one."
            )
        trainer = Trainer(self._network, training, _SEED, work, self._progress)
        parts = [(self._parent.task_delta, 1), (trainer.base(_EPOCHS, has_head=True), 1)]
        joined = {layer: weighted_factors(layer, parts) for layer in self._parent.layers}
        task_delta = Adapter({layer: own for layer, own in joined.items() if own})
        if not self._parent.adapters:
            return task_delta, {}
        outliers = synthesise_outliers(training, len(training), _SEED)
        is_papers = self._parent.manifest.training.get("recipe") == "paper"
        adapters = trainer.adapters(outliers, _ADAPTER_EPOCHS, "paper" if is_papers else "default")
        return task_delta, {**self._parent.adapters, **adapters}

    def _scorer_rows(
        self,
        model: Model,
        chosen: dict[str, float],
        pictures: Examples,
        head: Refit | None,
        outputs: Outputs | None,
    ) -> ScorerRows:
        """Reviewed pictures under a mix. If they fitted `head`, their logits are out of fold."""
        mix = Mix.of(model.digest, model.adapters, chosen)
        logits, features, *_ = outputs or self._runner().run(
            "Scoring", mix, pictures, len(pictures)
        )
        if head:
            logits = head.unseen_logits(self._head_inputs(features), _folds(pictures))
        kinds = np.where(pictures.labels == UNKNOWN, Kind.UNKNOWN, Kind.CLEAN)
        # Their groups must differ from the held-out images', which count from 0 too.
        return ScorerRows(logits, features, pictures.labels, kinds, -1 - pictures.groups)

    def _table(
        self,
        model: Model,
        chosen: dict[str, float],
        images: HeldOut,
        more: ScorerRows,
        is_own: bool,
    ) -> Table:
        mix = Mix.of(model.digest, model.adapters, chosen)
        outputs = self._runner().run("Calibrating", mix, images.views(), len(images))
        table = make_table(model, mix, chosen, images, outputs, more)
        if is_own:
            return table
        # A scorer from one tenant's few classes would reject all the others, so the old one stays.
        scorer = replace(model.tables[""].scorer, head_scores=table.scorer.head_scores)
        batch = scorer.batch(*outputs)
        scores = {name: compute_score(name, batch).astype(np.float32) for name in scorer.names}
        return replace(table, scorer=scorer, scores=scores)

    def _parents_table(self, features: Floats, reviewed: Examples, labels: list[str]) -> Table:
        """Its first table, whose scorer has been given the new classes' means."""
        table, means = next(iter(self._parent.tables.values())), self._parents_means(len(labels))
        for number in range(len(self._parent.manifest.labels), len(labels)):
            if (own := reviewed.labels == number).any():
                means[number] = unit(features[own]).mean(axis=0)
        return replace(table, scorer=replace(table.scorer, means=means))

    def _parents_means(self, classes: int) -> Floats:
        means = next(iter(self._parent.tables.values())).scorer.means
        return np.pad(means, ((0, classes - len(means)), (0, 0)))

    def _head_inputs(self, features: Floats) -> Floats:
        features = features.astype(np.float64)
        return unit(features) if isinstance(self._network.head, TextHead) else features

    def _runner(self) -> OfflineRunner:
        """A new one each time, since training changes the weights that one would keep."""
        return OfflineRunner(self._network, self._progress)


def _folds(examples: Examples) -> Integers:
    """Each example's fold, which its group decides."""
    return examples.groups % FOLDS


def _without(names: Sequence[str], labels: Sequence[str]) -> list[str]:
    known = set(map(fold, labels))
    return [name for name in names if fold(name) not in known]
