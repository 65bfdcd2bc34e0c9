"""A checkpoint's own classification head, and the names of its classes."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from trustlora.errors import InvalidModel
from trustlora.model.source import Source

_PRETRAINING_CLASSES = 1000


@dataclass(frozen=True)
class CheckpointLabels:
    """The class names of a checkpoint's classification head, in order."""

    names: list[str]
    are_named: bool
    """False where the checkpoint only numbers its classes."""

    @property
    def look_like_pretraining(self) -> bool:
        return len(self.names) >= _PRETRAINING_CLASSES


def read_config(source: Source) -> dict[str, Any]:
    try:
        return dict(json.loads((source.folder / "config.json").read_bytes()))
    except (ValueError, TypeError) as error:
        raise InvalidModel(f"The config.json of {source.name} is not valid: {error}") from None


def is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config


def checkpoint_labels(source: Source) -> CheckpointLabels | None:
    """The checkpoint's class names, or None if it has no classification head."""
    config = read_config(source)
    try:
        names = _timm_labels(source, config) if is_timm(config) else _transformers_labels(config)
    except (KeyError, TypeError, AttributeError) as error:
        raise InvalidModel(
            f"The config.json of {source.name} does not name its classes in order ({error!r})."
        ) from None
    if not names:
        return None
    if all(name in (f"LABEL_{i}", str(i)) for i, name in enumerate(names)):
        return CheckpointLabels([str(i) for i in range(len(names))], are_named=False)
    counts = Counter(names)  # ImageNet has two cranes.
    return CheckpointLabels(
        [n if counts[n] == 1 else f"{n} ({i})" for i, n in enumerate(names)], True
    )


def _transformers_labels(config: dict[str, Any]) -> list[str]:
    if not any("ForImageClassification" in name for name in config.get("architectures") or ()):
        return []
    # transformers leaves out its default, which is two numbered classes.
    names = config.get("id2label") or {str(i): i for i in range(config.get("num_labels", 2))}
    return [str(names[str(i)]) for i in range(len(names))]


def _timm_labels(source: Source, config: dict[str, Any]) -> list[str]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    pretrained = config.get("pretrained_cfg", {})
    count = config.get("num_classes", pretrained.get("num_classes", 0))
    if not count or not _has_rows(source, count):
        return []
    if names := config.get("label_names") or pretrained.get("label_names"):
        return [str(names[i] if isinstance(names, list) else names[str(i)]) for i in range(count)]
    if subset := infer_imagenet_subset({"num_classes": count}):
        return list(ImageNetInfo(subset).label_names())
    return [str(i) for i in range(count)]


def _has_rows(source: Source, count: int) -> bool:
    for path in source.weight_files:
        with safe_open(path, "pt") as file:
            if any(file.get_slice(key).get_shape()[:1] == [count] for key in file.keys()):  # noqa: SIM118
                return True
    return False


def detach_head(module: Any, source: Source) -> nn.Linear:
    """Takes the last layer off a classifier, which then gives the features that the layer saw."""
    config = read_config(source)
    if config.get("problem_type") in ("multi_label_classification", "regression"):
        raise InvalidModel(
            f"{source.name} is for {config['problem_type']}, not one label an image."
        )
    layers = [(n, m) for n, m in module.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    path, last = layers[-1]
    outputs, inputs = last.weight.flatten(1).shape
    head = nn.Linear(inputs, outputs)
    bias = torch.zeros(outputs) if last.bias is None else last.bias
    head.load_state_dict({"weight": last.weight.flatten(1), "bias": bias})
    module.set_submodule(path, nn.Identity())
    return head
