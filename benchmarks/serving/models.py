"""Model folders for timing. Their heads and adapters are random, which costs the same to run."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.saving import save_calibration
from trustlora.calibration.tables import make_table
from trustlora.datasets.views import Examples, ViewFile
from trustlora.lora.adapter import Adapter
from trustlora.lora.mix import Mix, coefficients
from trustlora.model.backbone import Backbone
from trustlora.model.fingerprints import Fingerprints
from trustlora.model.folder import Model, save_weights
from trustlora.model.heads import Head
from trustlora.model.manifest import BackboneReference, Defaults, Manifest, write_manifest
from trustlora.model.network import Network
from trustlora.model.source import hub_source, local_source
from trustlora.settings import starter_folder
from trustlora.training.lora import TrainableLora
from trustlora.training.stages import ADAPTER_RANK

BACKBONES = {"dinov2-s": "facebook/dinov2-small", "resnet-50": "timm/resnet50.a1_in1k"}
CLASSES = 10


def model_folder(name: str, work: Path) -> Path:
    """`starter`, one of `BACKBONES` at 224 px, or `tiny`, which takes almost no time."""
    if name == "starter":
        return starter_folder()
    folder = work / name
    if not (folder / "model.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        if name == "tiny":
            sizes = {"image_size": 8, "patch_size": 8, "hidden_size": 16, "num_attention_heads": 1}
            config = transformers.Dinov2Config(**sizes, num_hidden_layers=1)
            transformers.Dinov2Model(config).save_pretrained(folder / "backbone")
            transformers.BitImageProcessor().save_pretrained(folder / "backbone")
            _write(folder, Backbone(local_source(folder / "backbone")), 8)
        else:
            _write(folder, Backbone(hub_source(BACKBONES[name])), 224)
    return folder


def _adapter(backbone: Backbone, seed: int) -> Adapter:
    lora = TrainableLora(backbone, ADAPTER_RANK, train_a=False, seed=seed)
    for b in lora.b:
        torch.nn.init.normal_(b, std=0.002)
    return lora.adapter()


def _write(folder: Path, backbone: Backbone, size: int) -> None:
    steps, source = backbone.reference_preprocessing().at_size(size), backbone.source
    head = Head(backbone(torch.zeros(1, 3, size, size)).shape[1], CLASSES)
    adapters = {name: _adapter(backbone, seed) for seed, name in enumerate(coefficients(0.5))}
    manifest = Manifest(
        backbone=BackboneReference(
            name=source.name, revision=source.revision, sha256=source.digest()
        ),
        labels=[str(number) for number in range(CLASSES)],
        preprocessing=steps,
        head="head.safetensors",
        task_delta=None,
        adapters={name: f"adapters/{name}" for name in adapters},
        tables=["to come"],
        defaults=Defaults(max_risk=0.99),
    )
    model = Model.unsaved(folder, manifest, Network(backbone, head, steps), Adapter({}), adapters)
    save_weights(model)

    random, views, rows = np.random.default_rng(0), ViewFile.temporary(1), np.arange(1200)
    for _ in rows:
        views.append(np.zeros(3, np.uint8))
    known = Examples.ungrouped(views, rows[:1000], rows[:1000] % CLASSES)
    held_out = HeldOut.arrange(
        known, Examples.ungrouped(views, rows[1000:], np.full(200, -1)), 0, real=True
    )
    outputs = tuple(random.normal(size=(len(held_out), n)) for n in (CLASSES, head.in_features))
    mix = Mix.of(model.digest, adapters, coefficients(0.5))
    table = make_table(model, mix, coefficients(0.5), held_out, outputs)
    # Its scores are made up, so the same will do for int8. A real model's twin is measured.
    tables = {"alpha-0.50": replace(table, int8=table.as_int8(table.predicted, table.scores))}
    none = np.zeros(0, np.int64)
    write_manifest(
        folder, save_calibration(folder, manifest, tables, None, Fingerprints(none, none))
    )
