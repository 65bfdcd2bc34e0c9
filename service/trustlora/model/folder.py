"""A trained model, and its folder on disk."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch

from trustlora.decision.scores import ScoreName, get_score
from trustlora.decision.table import Table, shared_scores
from trustlora.errors import InvalidModel
from trustlora.images.preprocess import Preprocessing
from trustlora.lora.adapter import Adapter, Layer, tensors_digest
from trustlora.lora.mix import COVARIATE, SEMANTIC, Mix
from trustlora.lora.peft_files import read_adapter, write_adapter
from trustlora.model.backbone import Backbone
from trustlora.model.heads import HEADS, Head
from trustlora.model.manifest import MANIFEST_FILE, BackboneReference, Manifest, read_manifest
from trustlora.model.network import Network
from trustlora.model.source import hub_source, local_source
from trustlora.model.table_file import parse_table


@dataclass(frozen=True)
class Model:
    """A loaded model folder: the network, its adapters and its calibration tables."""

    folder: Path
    manifest: Manifest
    network: Network
    """The base: backbone, task delta and head."""
    digest: str
    adapters: Mapping[str, Adapter]
    tables: Mapping[str, Table]
    """By mix id."""

    @property
    def layers(self) -> Mapping[str, Layer]:
        return self.network.backbone.layers

    @cached_property
    def scores(self) -> list[ScoreName]:
        """The scores that a policy may use: those in its tables.

        With no images, nothing says what a value means, unless it is a log-odds.
        """
        tables = self.tables.values()
        has_images = not all(table.is_empty for table in tables)
        return [name for name in shared_scores(tables) if has_images or get_score(name).is_log_odds]


def base_digest(
    backbone_sha256: str, task_delta: Adapter, head: Head, preprocessing: Preprocessing
) -> str:
    """A hash of all that determines the base's outputs. Mix ids are derived from it."""
    # Without defaults, so that a field added later leaves earlier digests as they are.
    steps = json.dumps(preprocessing.model_dump(exclude_defaults=True), sort_keys=True)
    parts = backbone_sha256 + task_delta.digest + tensors_digest(head.state_dict()) + steps
    return hashlib.sha256(parts.encode()).hexdigest()


def load_model(folder: Path, device: torch.device) -> Model:
    """Reads a model folder, and checks that its parts belong together."""
    manifest = read_manifest(folder)
    backbone = _load_backbone(folder, manifest.backbone)
    with reading(folder / manifest.head) as path:
        head = HEADS[manifest.head_kind].of(safetensors.torch.load(path.read_bytes()))
        if head.out_features != len(manifest.labels):
            raise ValueError(f"it has {head.out_features} rows for {len(manifest.labels)} labels")
    task_delta = Adapter({})
    if manifest.task_delta is not None:
        with reading(folder / manifest.task_delta) as path:
            task_delta = read_adapter(path, backbone.layers)
    digest = base_digest(manifest.backbone.sha256, task_delta, head, manifest.preprocessing)

    adapters = {}
    for name, relative in manifest.adapters.items():
        with reading(folder / relative) as path:
            adapters[name] = read_adapter(path, backbone.layers)
    if adapters and (missing := {COVARIATE, SEMANTIC} - adapters.keys()):
        raise InvalidModel(f"{folder / MANIFEST_FILE} names no {min(missing)} adapter.")

    tables = {}
    for relative in manifest.tables:
        with reading(folder / relative) as path:
            table = parse_table(path.read_bytes())
            if table.mix != Mix.of(digest, adapters, table.coefficients).id:
                raise ValueError("it was made for other weights or preprocessing")
            tables[table.mix] = table

    network = Network(backbone, head, manifest.preprocessing)
    network.absorb(task_delta)
    model = Model(folder, manifest, network.to(device), digest, adapters, tables)
    if manifest.defaults.score not in model.scores:
        raise InvalidModel(f"{folder / MANIFEST_FILE} has a default score that the model lacks.")
    return model


def save_weights(model: Model, task_delta: Adapter) -> None:
    folder, manifest = model.folder, model.manifest
    head = {name: tensor.cpu() for name, tensor in model.network.head.state_dict().items()}
    (folder / manifest.head).write_bytes(safetensors.torch.save(head))
    adapters = {manifest.adapters[name]: adapter for name, adapter in model.adapters.items()}
    if manifest.task_delta is not None:
        adapters[manifest.task_delta] = task_delta
    for relative, adapter in adapters.items():
        write_adapter(folder / relative, adapter, model.layers, manifest.backbone.name)
    if manifest.backbone.bundled is not None:
        model.network.backbone.source.copy_to(folder / manifest.backbone.bundled)


def _load_backbone(folder: Path, reference: BackboneReference) -> Backbone:
    if reference.bundled is not None or reference.revision is None:
        source = local_source(folder / (reference.bundled or reference.name))
    else:
        source = hub_source(reference.name, reference.revision)
    with source.unchanged():
        if source.digest() != reference.sha256:
            raise InvalidModel(
                f"The weights in {source.folder} are not those that the model was trained on. "
                "Restore them, or delete a damaged download to fetch it again."
            )
        backbone = Backbone(source, as_classifier=reference.is_classifier)
        if reference.is_classifier:
            backbone.split_off_head()
    return backbone


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turns any failure inside it into an `InvalidModel` that names `path`."""
    try:
        yield path
    except Exception as error:  # Whatever is wrong with the file, the user needs its name.
        cause = " ".join(str(error).split())
        raise InvalidModel(f"{path} is missing or damaged: {cause}") from error
