"""A PEFT adapter as a backbone: merged into its base model, with any head that it saved."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from trustlora.errors import InvalidAdapter, InvalidModel
from trustlora.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE, parse_adapter
from trustlora.model.backbone import find_layers
from trustlora.model.classifier import checkpoint_labels, is_timm, read_config
from trustlora.model.source import Source, find_source

_PROCESSOR_FILE = "preprocessor_config.json"
_MERGE_IT = "Merge it with PEFT's merge_and_unload(), save that model, and give its folder."
# PEFT's wrappers leave these in a tensor's name, some only in its earlier releases.
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(modules_to_save\.(default\.)?|base_layer\.)")


def find_backbone(name: str) -> Source:
    """A checkpoint by its folder or its name on the hub. An adapter's is made on the spot."""
    source = find_source(name, or_adapter=True)
    if source.weight_files:
        return source
    try:
        return _merged(source)
    except InvalidAdapter as error:
        raise InvalidModel(f"The adapter {name} cannot be used. {error} {_MERGE_IT}") from None
    except InvalidModel:
        raise
    except Exception as error:  # The libraries raise many types for a file that they dislike.
        cause = str(error).strip().partition("\n")[0]
        raise InvalidModel(f"The adapter {name} cannot be loaded: {cause}") from error


def _merged(adapter: Source) -> Source:
    if not (adapter.folder / WEIGHTS_FILE).exists():
        raise InvalidModel(
            f"The adapter {adapter.name} needs {WEIGHTS_FILE}. Pickled weights are never loaded. "
            "Save it again with a current PEFT."
        )
    config = json.loads((adapter.folder / CONFIG_FILE).read_bytes())
    base = _base(adapter, config)
    tensors = safetensors.torch.load_file(adapter.folder / WEIGHTS_FILE)
    factors = {key: tensor for key, tensor in tensors.items() if ".lora_" in key}
    replaced = {
        _WRAPPERS.sub("", key): tensor.float()
        for key, tensor in tensors.items()
        if key not in factors and ".original_module." not in key
    }
    module, untrained = _load(base, _labels(adapter, base, replaced))

    layers = find_layers(module, base)
    plain = json.dumps(config | {"modules_to_save": None, "bias": "none"}).encode()
    deltas = parse_adapter(plain, safetensors.torch.save(factors), layers).factors
    weights = module.state_dict()
    others = _replace(weights, replaced)
    for name, own in deltas.items():
        weight = weights[f"{layers[name].module_path}.weight"]
        weight += own.delta().view_as(weight)

    scratch = tempfile.TemporaryDirectory(prefix="trustlora-")
    merged = Source(adapter.name, None, Path(scratch.name), scratch)
    # Random weights are left out, so that loading names any that matter.
    trained = {key: own for key, own in weights.items() if key in replaced or key not in untrained}
    module.save_pretrained(merged.folder, state_dict=trained)
    # A checkpoint keeps the names that an older transformers had for its modules.
    for path in merged.weight_files if others else ():
        saved = safetensors.torch.load(path.read_bytes())
        others = _replace(saved, others)
        safetensors.torch.save_file(saved, path, {"format": "pt"})
    if others:
        raise InvalidAdapter(f"The tensor {min(others)[:200]} matches nothing in {base.name}.")
    for folder in (base.folder, adapter.folder):  # The adapter's own is the one it trained with.
        if (folder / _PROCESSOR_FILE).exists():
            shutil.copyfile(folder / _PROCESSOR_FILE, merged.folder / _PROCESSOR_FILE)
    return merged


def _base(adapter: Source, config: dict[str, Any]) -> Source:
    cure = f"Set base_model_name_or_path in its {CONFIG_FILE} to a hub name or a folder."
    if not (name := config.get("base_model_name_or_path")):
        raise InvalidModel(f"The adapter {adapter.name} names no base model. {cure}")
    beside = adapter.folder / name
    try:
        base = find_source(str(beside) if beside.is_dir() else name, config.get("revision"))
    except InvalidModel as error:
        raise InvalidModel(f"{error} It is the base of {adapter.name}. {cure}") from None
    if is_timm(read_config(base)):
        raise InvalidAdapter("Its base is a timm model.")
    return base


def _labels(adapter: Source, base: Source, replaced: dict[str, Tensor]) -> list[str] | None:
    """The names of the classes, or None if neither the adapter nor its base has a head."""
    inherited = own.names if (own := checkpoint_labels(base)) else None
    heads = [own for key, own in sorted(replaced.items()) if re.search("classifier.*weight", key)]
    if not heads:
        return inherited
    count = len(heads[-1])
    # PEFT does not save the model's config, which is where the names are.
    names = (adapter.folder / "config.json").exists() and read_config(adapter).get("id2label")
    if not names:
        return inherited if inherited and len(inherited) == count else list(map(str, range(count)))
    if not isinstance(names, dict) or names.keys() != set(map(str, range(count))):
        raise InvalidModel(
            f"The head of {adapter.name} has {count} outputs, so id2label in its config.json must "
            f'have the keys "0" to "{count - 1}".'
        )
    return [str(names[str(number)]) for number in range(count)]


def _load(base: Source, labels: list[str] | None) -> tuple[Any, set[str]]:
    """The base, as a classifier if there are labels, and the weights that its checkpoint lacks."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(base.folder, trust_remote_code=False)
    if labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {name: number for number, name in enumerate(labels)}
    kind = transformers.AutoModelForImageClassification if labels else transformers.AutoModel
    module, report = kind.from_pretrained(
        base.folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    return module, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _replace(weights: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies in those of `given` that `weights` has a name for, and returns the others."""
    for key in given.keys() & weights.keys():
        if given[key].shape != weights[key].shape or not given[key].isfinite().all():
            raise InvalidAdapter(f"The tensor {key} has the wrong shape, or is not finite.")
        weights[key].copy_(given[key])
    return {key: tensor for key, tensor in given.items() if key not in weights}
