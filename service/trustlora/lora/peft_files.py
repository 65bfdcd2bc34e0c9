"""Reads and writes adapters as PEFT's two files.

PEFT finds a layer only by its module path, which transformers changes between releases. So our
keys use that path, and the file's metadata maps each to the checkpoint's own, lasting name.
"""

import base64
import json
import re
import statistics
import struct
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from trustlora.errors import InvalidAdapter
from trustlora.lora.adapter import Adapter, Factors, Layer
from trustlora.lora.peft_config import PeftConfig, parse_config

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_KEY = re.compile(r"(?:base_model\.model\.)?(?P<path>.+)\.lora_(?P<factor>[AB])\.weight")
_LAYER_NAMES = "trustlora.layer_names"
_TRAINED_ON = "trustlora.trained_on"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def parse_adapter(config: bytes, weights: bytes, layers: Mapping[str, Layer]) -> Adapter:
    """An adapter from the contents of PEFT's two files.

    Every tensor must find its layer: a skipped one would silently serve the base's answers.
    """
    options = parse_config(config)
    try:
        tensors = safetensors.torch.load(weights)
        metadata = metadata_of(weights)
        lasting_names = {k: str(v) for k, v in json.loads(metadata.get(_LAYER_NAMES, "{}")).items()}
        packed = base64.b64decode(metadata.get(_TRAINED_ON, ""))
        trained_on = frozenset(value for (value,) in struct.iter_unpack("<q", packed))
    except Exception as error:  # Its own error for the header, torch's for the contents.
        raise InvalidAdapter(
            f"The weights are not a readable safetensors file ({str(error)[:200]}). "
            f"Send PEFT's {WEIGHTS_FILE}; pickles are never loaded."
        ) from None
    if not tensors:
        raise InvalidAdapter("The weights file holds no tensors.")

    by_path = {alias: layer for layer in layers.values() for alias in layer.aliases} | dict(layers)
    pairs: dict[Layer, dict[str, Tensor]] = defaultdict(dict)
    for key in sorted(tensors):
        tensor, shown = tensors[key], key[:200]
        if not (parts := _KEY.fullmatch(key)):
            raise InvalidAdapter(f"The tensor {shown} is not a lora_A or lora_B weight.")
        if not (layer := by_path.get(lasting_names.get(parts["path"], parts["path"]))):
            raise InvalidAdapter(
                f"The tensor {shown} matches no linear or convolutional layer of this backbone "
                f"(such as {next(reversed(list(layers)))}). Is it for another backbone?"
            )
        if parts["factor"] in pairs[layer]:
            raise InvalidAdapter(f"The tensor {shown} repeats another for the layer {layer.name}.")
        if tensor.dtype not in _FLOATS:
            raise InvalidAdapter(f"The tensor {shown} is {tensor.dtype}, not 16 to 64-bit floats.")
        if not tensor.isfinite().all():
            raise InvalidAdapter(f"The tensor {shown} has non-finite values (NaN or infinity).")
        pairs[layer][parts["factor"]] = tensor.float()
    factors = {layer.name: _factors(layer, pair, options) for layer, pair in pairs.items()}
    return Adapter(factors, trained_on)


def metadata_of(content: bytes) -> dict[str, str]:
    """The metadata in a safetensors file's header."""
    # safetensors offers metadata only from a path. The header is JSON after its 8-byte length.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return header.get("__metadata__") or {}


def _factors(layer: Layer, pair: dict[str, Tensor], options: PeftConfig) -> Factors:
    rank = options.rank(layer)
    outputs, *inputs = layer.shape
    shapes = {"A": (rank, *inputs), "B": (outputs, rank) + (1,) * (len(inputs) - 1)}
    for factor, shape in shapes.items():
        if factor not in pair:
            raise InvalidAdapter(f"The layer {layer.name} has no lora_{factor} tensor.")
        if rank < 1 or pair[factor].shape != shape:
            raise InvalidAdapter(
                f"{layer.name}.lora_{factor} has the shape {tuple(pair[factor].shape)}, but this "
                f"backbone and the config's rank {rank} need {shape}."
            )
    factors = Factors(pair["A"], pair["B"].flatten(1) * options.scale(layer))
    # The bound nearly always settles it, and the dense product would be half of a version's load.
    bound = 2 * rank * factors.a.abs().max() * factors.b.abs().max()
    if not (bound.isfinite() or factors.delta().isfinite().all()):
        raise InvalidAdapter(f"The delta of {layer.name} is non-finite in float32.")
    return factors


def serialise_adapter(
    adapter: Adapter, layers: Mapping[str, Layer], backbone_name: str
) -> tuple[bytes, bytes]:
    """The contents of PEFT's two files: (config, weights).

    lora_alpha equals each rank, as the scale is already in B.
    """
    tensors, names = {}, {}
    for name, factors in adapter.factors.items():
        path = layers[name].module_path
        b = factors.b if factors.a.ndim == 2 else factors.b[:, :, None, None]
        tensors[f"base_model.model.{path}.lora_A.weight"] = factors.a.contiguous()
        tensors[f"base_model.model.{path}.lora_B.weight"] = b.contiguous()
        names[path] = name
    rank = statistics.mode(factors.rank for factors in adapter.factors.values())
    other_ranks = {
        f"^({re.escape(path)}|{re.escape(name)})": adapter.factors[name].rank
        for path, name in names.items()
        if adapter.factors[name].rank != rank
    }
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": backbone_name,
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": other_ranks,
        "alpha_pattern": other_ranks,
        "target_modules": sorted(names),
        "bias": "none",
        "inference_mode": True,
    }
    text = json.dumps(config, indent=2) + "\n"
    metadata = {"format": "pt", _LAYER_NAMES: json.dumps(names)}
    if seen := sorted(adapter.trained_on):
        metadata[_TRAINED_ON] = base64.b64encode(struct.pack(f"<{len(seen)}q", *seen)).decode()
    return text.encode(), safetensors.torch.save(tensors, metadata)


def read_adapter(folder: Path, layers: Mapping[str, Layer]) -> Adapter:
    config, weights = (folder / CONFIG_FILE).read_bytes(), (folder / WEIGHTS_FILE).read_bytes()
    return parse_adapter(config, weights, layers)


def write_adapter(
    folder: Path, adapter: Adapter, layers: Mapping[str, Layer], backbone_name: str
) -> None:
    config, weights = serialise_adapter(adapter, layers, backbone_name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_bytes(config)
    (folder / WEIGHTS_FILE).write_bytes(weights)
