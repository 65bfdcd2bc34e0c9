"""Fits a task's models, and measures them on its test images."""

import hashlib
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from rich.progress import Progress
from sklearn.metrics import roc_auc_score

from benchmarks.few_images.tasks import FEWER_TABLES, MAX_RISK, Task
from benchmarks.monitoring.damage import UNSEEN
from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.held_out_file import open_model_images
from trustlora.calibration.offline import OfflineRunner
from trustlora.calibration.tables import Outputs, make_table
from trustlora.cli.main import app
from trustlora.datasets.corruptions import corrupt_at_random
from trustlora.datasets.folders import read_image
from trustlora.datasets.views import ViewFile
from trustlora.decision.decider import Decider
from trustlora.decision.rule import Rule
from trustlora.decision.table import Table
from trustlora.decision.traffic import Kind, Traffic
from trustlora.images.preprocess import Pixels
from trustlora.lora.mix import Mix, coefficients
from trustlora.model.folder import Model, load_model
from trustlora.training.sample import read_sample
from trustlora.training.stages import COVARIATE_VIEWS, Trainer

TRAFFIC = Traffic(0.3, 0.1)
QUIET = Progress(disable=True)
_MOST_KNOWN, _MOST_UNKNOWN = 400, 80

# By a network's weights and a view. Frozen features are the same for every quick model.
_features: dict[tuple[str, bytes], np.ndarray] = {}


def _fitted(task: Task, name: str, *options: object, with_unknowns: bool = True) -> Model:
    if not (task.folder / name / "model.json").exists():
        arguments = [*task.fit_arguments(name, with_unknowns=with_unknowns), *map(str, options)]
        real = OfflineRunner.tables

        def without_trust(*given: object, **named: object) -> dict[str, Table]:
            return real(*given, **named | {"defers_trust": True})

        with mock.patch.object(OfflineRunner, "tables", without_trust):
            app(arguments, standalone_mode=False)
    return load_model(task.folder / name, torch.device("cpu"))


def _outputs(model: Model, mix: Mix, views: Sequence[Pixels]) -> Outputs:
    weights = model.task_delta.digest + (mix.id if mix.parts else "")
    keys = [(weights, hashlib.sha256(view.tobytes()).digest()) for view in views]
    if new := {key: view for key, view in zip(keys, views, strict=True) if key not in _features}:
        features = OfflineRunner(model.network, QUIET).run("", mix, new.values(), len(new))[1]
        _features.update(zip(new, features, strict=True))
    features, head = np.stack([_features[key] for key in keys]), model.network.head
    return features @ head.weight.numpy().T + head.bias.numpy(), features


class Test:
    """A task's test images: known ones, a corrupted copy of each, and unknown ones."""

    def __init__(self, task: Task, model: Model) -> None:
        known, unknown = task.images(test=True)
        known, unknown = known[:_MOST_KNOWN], unknown[:_MOST_UNKNOWN]
        view = model.network.preprocessing.view
        self.clean = [view(read_image(path)) for path in known]
        damaged = [corrupt_at_random(own, _generator(own)) for own in self.clean]
        self.views = [*self.clean, *damaged, *(view(read_image(path)) for path in unknown)]
        self.classes = np.array([model.manifest.labels.index(path.parent.name) for path in known])
        self.labels = np.concatenate([self.classes, self.classes, np.full(len(unknown), -1)])
        self.kinds = np.repeat(list(Kind), [len(known), len(known), len(unknown)])

    def of_policy(self, model: Model, table: Table, risk: float, *, estimate: bool) -> dict:
        decider = Decider(table, Rule("max_risk", risk, "fused", TRAFFIC, estimate))
        decided = decider.decide(*_outputs(model, _mix(model, table.coefficients), self.views))
        weights, wrong = TRAFFIC.weights(self.kinds), decided.labels != self.labels
        accepted = weights @ decided.accepted
        return {
            "Accuracy": 1 - wrong[self.kinds == Kind.CLEAN].mean(),
            "Accepted": accepted,
            "Wrong": weights @ (decided.accepted & wrong) / accepted if accepted else 0,
        }


def _generator(view: Pixels) -> np.random.Generator:
    return np.random.default_rng(list(hashlib.sha256(view.tobytes()).digest()))


def _mix(model: Model, chosen: dict[str, float]) -> Mix:
    return Mix.of(model.digest, model.adapters, chosen)


def _by_default(
    task: Task, model: Model, risk: float = MAX_RISK, *, estimate: bool = False
) -> dict:
    table = next(iter(model.tables.values()))
    return Test(task, model).of_policy(model, table, risk, estimate=estimate)


def _table(model: Model, chosen: dict[str, float], images: HeldOut) -> Table:
    mix = _mix(model, chosen)
    return make_table(model, mix, chosen, images, _outputs(model, mix, list(images.views())))


def released(task: Task, checkout: Path) -> dict:
    model = load_model(task.fit_with_release(checkout), torch.device("cpu"))
    return {"The release": _by_default(task, model)}


def accepted(task: Task) -> dict:
    return {
        "`fit --quick`": _by_default(task, _fitted(task, "quick", "--quick")),
        "`fit`": _by_default(task, _fitted(task, "full", *FEWER_TABLES)),
    }


def quick_estimate(task: Task) -> dict:
    model = _fitted(task, "no-unknowns", "--quick", with_unknowns=False)
    return {"`fit --quick`": _by_default(task, model, 0.05, estimate=True)}


def full_estimate(task: Task) -> dict:
    """Unknown images train nothing, so the model is calibrated again without them."""
    model = _fitted(task, "full", *FEWER_TABLES)
    own = open_model_images(model)
    with closing(own.known.file), closing(ViewFile.temporary(len(next(iter(own.known))))) as file:
        known = replace(own.known, file=file, indices=np.array(list(map(file.append, own.known))))
        images = HeldOut.arrange(known, known.take(np.arange(0)), task.seed, real=False)
        table = _table(model, coefficients(0.5), images)
    return {"`fit`": Test(task, model).of_policy(model, table, 0.05, estimate=True)}


def damage(task: Task) -> dict:
    model = _fitted(task, "full", *FEWER_TABLES)
    test, kinds = Test(task, model), list(UNSEEN.values())
    unseen = [kinds[n % len(kinds)](own, _generator(own)) for n, own in enumerate(test.clean)]

    def measured(model: Model, chosen: dict[str, float]) -> dict[str, float]:
        logits, _ = _outputs(model, mix := _mix(model, chosen), test.views)
        right, rows = logits.argmax(axis=1) == test.labels, test.kinds != Kind.CORRUPTED
        surest = torch.tensor(logits).double().softmax(1).max(1).values.numpy()
        return {
            "Clean": right[test.kinds == Kind.CLEAN].mean(),
            "Corrupted": right[test.kinds == Kind.CORRUPTED].mean(),
            "Unseen damage": np.mean(_outputs(model, mix, unseen)[0].argmax(1) == test.classes),
            "MSP's AUROC": roc_auc_score(test.kinds[rows] == Kind.CLEAN, surest[rows]),
        }

    mixes = {"The base": {}, "α = 0": coefficients(0), "α = 1": coefficients(1)}
    figures = {name: measured(model, chosen) for name, chosen in mixes.items()}
    size = model.manifest.preprocessing.view_size
    with closing(ViewFile.temporary(size)) as file, tempfile.TemporaryDirectory() as work:
        trainer = Trainer(model.network, read_sample(model, file), task.seed + 1, Path(work), QUIET)
        longer = replace(model, task_delta=trainer.base(COVARIATE_VIEWS, has_head=True))
    return figures | {"The base, trained as long": measured(longer, {})}
