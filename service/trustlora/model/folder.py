"""A trained model, and its folder on disk."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from trustlora.decision.table import Table
from trustlora.errors import InvalidModel
from trustlora.images.preprocess import Preprocessing
from trustlora.lora.adapter import Adapter, Layer, tensors_digest
from trustlora.lora.mix import COVARIATE, SEMANTIC, Mix
from trustlora.lora.peft_files import read_adapter, write_adapter
from trustlora.model.backbone import Backbone
from trustlora.model.manifest import MANIFEST_FILE, BackboneReference, Manifest, read_manifest
from trustlora.model.network import Network
from trustlora.model.source import hub_source, local_source
from trustlora.model.table_file import read_table, write_table


@dataclass(frozen=True)
class Model:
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


def base_digest(
    backbone_sha256: str, task_delta: Adapter, head: nn.Linear, preprocessing: Preprocessing
) -> str:
    # Without defaults, so that a field added later leaves earlier digests as they are.
    steps = json.dumps(preprocessing.model_dump(exclude_defaults=True), sort_keys=True)
    parts = backbone_sha256 + task_delta.digest + tensors_digest(head.state_dict()) + steps
    return hashlib.sha256(parts.encode()).hexdigest()


def load_model(folder: Path, device: torch.device) -> Model:
    manifest = read_manifest(folder)
    backbone = _load_backbone(folder, manifest.backbone)
    with _reading(folder / manifest.head) as path:
        weights = safetensors.torch.load(path.read_bytes())
        head = nn.Linear(weights["weight"].shape[1], len(manifest.labels))
        head.load_state_dict(weights)
    with _reading(folder / manifest.task_delta) as path:
        task_delta = read_adapter(path, backbone.layers)
    digest = base_digest(manifest.backbone.sha256, task_delta, head, manifest.preprocessing)

    adapters = {}
    for name, relative in manifest.adapters.items():
        with _reading(folder / relative) as path:
            adapters[name] = read_adapter(path, backbone.layers)
    if missing := {COVARIATE, SEMANTIC} - adapters.keys():
        raise InvalidModel(f"{folder / MANIFEST_FILE} names no {min(missing)} adapter.")

    tables = {}
    for relative in manifest.tables:
        with _reading(folder / relative) as path:
            table = read_table(path)
            if table.mix != Mix.of(digest, adapters, table.coefficients).id:
                raise ValueError("it was made for other weights or preprocessing")
            tables[table.mix] = table

    network = Network(backbone, head, manifest.preprocessing)
    network.absorb(task_delta)
    return Model(manifest, network.to(device), digest, adapters, tables)


def save_model(folder: Path, model: Model, task_delta: Adapter) -> None:
    """The manifest goes last, so that a half-written folder is never taken for a model."""
    manifest = model.manifest
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MANIFEST_FILE).unlink(missing_ok=True)
    head = {name: tensor.cpu() for name, tensor in model.network.head.state_dict().items()}
    (folder / manifest.head).write_bytes(safetensors.torch.save(head))
    adapters = {manifest.adapters[name]: adapter for name, adapter in model.adapters.items()}
    for relative, adapter in (adapters | {manifest.task_delta: task_delta}).items():
        write_adapter(folder / relative, adapter, model.layers, manifest.backbone.name)
    for relative, table in zip(manifest.tables, model.tables.values(), strict=True):
        write_table(folder / relative, table)
    text = manifest.model_dump_json(indent=2) + "\n"
    (folder / MANIFEST_FILE).write_text(text, encoding="utf-8")


def _load_backbone(folder: Path, reference: BackboneReference) -> Backbone:
    if reference.revision is None:
        source = local_source(folder / reference.name)
    else:
        source = hub_source(reference.name, reference.revision)
    if source.digest() != reference.sha256:
        raise InvalidModel(
            f"The weights in {source.folder} are not those that the model was trained on. "
            "Restore them, or delete a damaged download to fetch it again."
        )
    return Backbone(source)


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except Exception as error:  # Whatever is wrong with the file, the user needs its name.
        cause = " ".join(str(error).split())
        raise InvalidModel(f"{path} is missing or damaged: {cause}") from error
