"""Checks on an uploaded model's backbone, whose settings could make a library do more than load.

transformers and timm take from config.json the names of code to import, kernels to download and
other files to read. None of those settings is needed by a backbone that `fit` can use.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from trustlora.errors import InvalidModel
from trustlora.model.classifier import is_timm, read_config
from trustlora.model.manifest import BackboneReference
from trustlora.model.source import Source

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_REFUSED_KEYS = {
    *("auto_map", "custom_pipelines", "quantization_config", "kernel_config", "use_kernels"),
    *("transformers_weights", "configuration_files", "gguf_file", "backbone", "timm_model_id"),
    *("file", "checkpoint_path", "pretrained_cfg_overlay", "use_pretrained_backbone"),
}
_BUILT_IN_KERNELS = ("eager", "sdpa")


def check_reference(reference: BackboneReference) -> None:
    """Raises unless the backbone is in the folder, or is one commit of a repository on the hub."""
    if reference.bundled is not None or reference.revision is None:
        return
    if not (_HUB_NAME.fullmatch(reference.name) and _COMMIT.fullmatch(reference.revision)):
        raise InvalidModel(
            f"The backbone {reference.name[:200]!r} at {reference.revision[:80]!r} is not a name "
            "and a commit on the Hugging Face hub."
        )


def check_source(source: Source) -> None:
    """Raises if loading a checkpoint could run its code, or read a file outside its folder."""
    config = read_config(source)
    for key, value in _settings(config):
        is_kernel = key.endswith(("_implementation", "_implementation_internal"))
        # timm reads a name such as `hf-hub:x/y` as a place to load from.
        is_foreign = key == "architecture" and not _PLAIN_NAME.fullmatch(str(value))
        if value and (
            key in _REFUSED_KEYS or is_foreign or (is_kernel and value not in _BUILT_IN_KERNELS)
        ):
            raise InvalidModel(
                f"The backbone's config.json sets `{key[:80]}`, which could load other code or "
                "files. An upload may not. Serve such a model with --model."
            )
    if is_timm(config) and not (source.folder / "model.safetensors").is_file():
        raise InvalidModel("A timm backbone needs its weights in model.safetensors.")
    if (source.folder / "adapter_config.json").exists():  # It may name any other model to load.
        raise InvalidModel("The backbone's folder holds an adapter. Give each a folder of its own.")
    shards = {path.name for path in source.weight_files}
    for index in source.folder.glob("*.index.json"):
        try:
            named = set(json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InvalidModel(f"The backbone's {index.name} is damaged: {error!r}") from None
        if index.name.startswith("model") and not named <= shards:
            raise InvalidModel(f"The backbone's {index.name} names a file that is not its own.")


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Every key and value at any depth, less the names of classes, which may be any word."""
    for key, value in config.items():
        yield key, value
        if isinstance(value, dict) and key not in ("label2id", "label_descriptions"):
            yield from _settings(value)
