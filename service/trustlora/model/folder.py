"""A trained model, and its folder on disk."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Self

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
from trustlora.model.source import Source, hub_source, local_source
from trustlora.model.table_file import parse_table


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A model folder's contents, less the backbone's weights. It is all that planning needs."""

    folder: Path
    manifest: Manifest
    digest: str
    """Of the base: backbone, task delta, head and preprocessing."""
    layers: Mapping[str, Layer]
    task_delta: Adapter
    head: Head
    adapters: Mapping[str, Adapter]
    tables: Mapping[str, Table]
    """By mix id."""

    @property
    def trunk(self) -> str:
        """A digest of the backbone and the task delta, which is what an adapter was trained on."""
        parts = self.manifest.backbone.sha256 + self.task_delta.digest
        return hashlib.sha256(parts.encode()).hexdigest()

    @cached_property
    def scores(self) -> list[ScoreName]:
        """The scores that a policy may use: those in its tables.

        With no images, nothing says what a value means, unless it is a log-odds.
        """
        tables = self.tables.values()
        has_images = not all(table.is_empty for table in tables)
        return [name for name in shared_scores(tables) if has_images or get_score(name).is_log_odds]


@dataclass(frozen=True, kw_only=True)
class Model(ModelInfo):
    """A model folder with a network of its own, as commands use it."""

    network: Network
    """The base: the backbone with the task delta in its weights, and the head."""

    @classmethod
    def unsaved(
        cls,
        folder: Path,
        manifest: Manifest,
        network: Network,
        task_delta: Adapter,
        adapters: Mapping[str, Adapter],
    ) -> Self:
        """A model that was just made, and has no tables yet."""
        head, steps = network.head, network.preprocessing
        return cls(
            folder=folder,
            manifest=manifest,
            digest=base_digest(manifest.backbone.sha256, task_delta, head, steps),
            layers=network.backbone.layers,
            task_delta=task_delta,
            head=head,
            adapters=adapters,
            tables={},
            network=network,
        )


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
    with verified_source(folder, manifest.backbone) as source:
        backbone = load_backbone(source, manifest.backbone)
    info = read_model(folder, manifest, backbone.layers)
    network = Network(backbone, info.head, manifest.preprocessing)
    network.absorb(info.task_delta)
    parts = {field.name: getattr(info, field.name) for field in fields(info)}
    return Model(**parts, network=network.to(device))


def read_model(folder: Path, manifest: Manifest, layers: Mapping[str, Layer]) -> ModelInfo:
    """Reads and checks all of a model folder but its backbone, whose `layers` these are."""
    with reading(folder / manifest.head) as path:
        head = HEADS[manifest.head_kind].of(safetensors.torch.load(path.read_bytes()))
        if head.out_features != len(manifest.labels):
            raise ValueError(f"it has {head.out_features} rows for {len(manifest.labels)} labels")
    task_delta = Adapter({})
    if manifest.task_delta is not None:
        with reading(folder / manifest.task_delta) as path:
            task_delta = read_adapter(path, layers)
    digest = base_digest(manifest.backbone.sha256, task_delta, head, manifest.preprocessing)

    adapters = {}
    for name, relative in manifest.adapters.items():
        with reading(folder / relative) as path:
            adapters[name] = read_adapter(path, layers)
    if adapters and (missing := {COVARIATE, SEMANTIC} - adapters.keys()):
        raise InvalidModel(f"{folder / MANIFEST_FILE} names no {min(missing)} adapter.")

    tables = {}
    for relative in manifest.tables:
        with reading(folder / relative) as path:
            table = parse_table(path.read_bytes())
            if table.mix != Mix.of(digest, adapters, table.coefficients).id:
                raise ValueError("it was made for other weights or preprocessing")
            tables[table.mix] = table

    model = ModelInfo(
        folder=folder,
        manifest=manifest,
        digest=digest,
        layers=layers,
        task_delta=task_delta,
        head=head.eval().requires_grad_(False),
        adapters=adapters,
        tables=tables,
    )
    if manifest.defaults.score not in model.scores:
        raise InvalidModel(f"{folder / MANIFEST_FILE} has a default score that the model lacks.")
    return model


def save_weights(model: Model) -> None:
    folder, manifest = model.folder, model.manifest
    head = {name: tensor.cpu() for name, tensor in model.network.head.state_dict().items()}
    (folder / manifest.head).write_bytes(safetensors.torch.save(head))
    adapters = {manifest.adapters[name]: adapter for name, adapter in model.adapters.items()}
    if manifest.task_delta is not None:
        adapters[manifest.task_delta] = model.task_delta
    for relative, adapter in adapters.items():
        write_adapter(folder / relative, adapter, model.layers, manifest.backbone.name)
    if manifest.backbone.bundled is not None:
        model.network.backbone.source.copy_to(folder / manifest.backbone.bundled)


@contextmanager
def verified_source(folder: Path, reference: BackboneReference) -> Iterator[Source]:
    """A model's checkpoint, with the hash that it must have. It must not change until the exit."""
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
        yield source


def load_backbone(source: Source, reference: BackboneReference) -> Backbone:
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
