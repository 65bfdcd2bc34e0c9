"""A frozen timm or transformers network that turns images into feature vectors."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from PIL import Image
from safetensors import safe_open
from torch import Tensor, nn

from trustlora.errors import InvalidModel
from trustlora.images.preprocess import Preprocessing
from trustlora.lora.adapter import Layer, tensors_digest
from trustlora.model.classifier import detach_head, is_timm, read_config
from trustlora.model.image_towers import IMAGE_TOWERS, ImageTower
from trustlora.model.source import Source


class Backbone(nn.Module):
    """A frozen feature extractor, from normalised images `(n, 3, size, size)` to `(n, width)`.

    `layers` lists the linear and convolutional layers that an adapter may change.
    """

    def __init__(self, source: Source, *, as_classifier: bool = False) -> None:
        """Loads the weights. With `as_classifier` it keeps the checkpoint's own head."""
        super().__init__()
        self.source = source
        self._is_timm = is_timm(read_config(source))
        self.tower = None if as_classifier else image_tower(source)
        try:
            load = _load_timm if self._is_timm else _load_transformers
            self.module, self._pool = load(source, as_classifier)
        except InvalidModel:
            raise
        except Exception as error:  # Both libraries raise many types for a folder they dislike.
            cause = str(error).strip().partition("\n")[0]
            raise InvalidModel(f"The backbone {source.name} cannot be loaded: {cause}") from error
        _copy_into_memory(self.module)
        self.eval().requires_grad_(False)
        self.layers = find_layers(self.module, source)

    def split_off_head(self) -> nn.Linear:
        """Removes and returns a classifier's last layer. The backbone then stops before it."""
        size = self.reference_preprocessing().input_size
        probe = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
        logits = self(probe)
        head = detach_head(self.module, self.source)
        paths = {p for p, module in self.module.named_modules() if type(module) is not nn.Identity}
        self.layers = {n: layer for n, layer in self.layers.items() if layer.module_path in paths}
        try:
            torch.testing.assert_close(head(self(probe)), logits, atol=1e-3, rtol=1e-3)
        except (AssertionError, RuntimeError):
            raise InvalidModel(
                f"The head of {self.source.name} is not one linear layer, so it cannot be kept. "
                "Pass --head new to train another."
            ) from None
        return head

    def forward(self, images: Tensor) -> Tensor:
        return self._pool(self.module(images))

    def with_patches(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """A vision-language model's features `(n, width)`, and patches `(n, patches, width)`."""
        assert self.tower is not None
        return self.tower.with_patches(self.module, images)

    def layer(self, name: str) -> nn.Linear | nn.Conv2d:
        module = self.module.get_submodule(self.layers[name].module_path)
        assert isinstance(module, nn.Linear | nn.Conv2d)
        return module

    def reference_preprocessing(self) -> Preprocessing:
        """The transform that the backbone's publisher evaluates with."""
        if self._is_timm:
            return _timm_preprocessing(self.module)
        return transformers_preprocessing(self.source)

    def publishers_transform(self, image: Image.Image) -> Tensor:
        """The image as a batch of one, preprocessed by the library's own code."""
        if self._is_timm:
            from timm.data import create_transform, resolve_data_config

            return create_transform(**resolve_data_config(model=self.module))(image)[None]
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(self.source.folder)
        return processor(image, return_tensors="pt")["pixel_values"]


_Loaded = tuple[nn.Module, Callable[[Any], Tensor]]


def _copy_into_memory(module: nn.Module) -> None:
    """The libraries may leave tensors mapped from the checkpoint, where they change with it."""
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone()


def _load_timm(source: Source, as_classifier: bool) -> _Loaded:
    import timm

    module: Any = timm.create_model(f"local-dir:{source.folder}", pretrained=True)
    if not as_classifier:
        module.reset_classifier(0)
    return module, lambda features: features.flatten(1)


def image_tower(source: Source) -> ImageTower | None:
    return IMAGE_TOWERS.get(str(read_config(source).get("model_type")))


def _load_transformers(source: Source, as_classifier: bool) -> _Loaded:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForImageClassification if as_classifier else transformers.AutoModel
    tower, more = None if as_classifier else image_tower(source), {}
    if tower:
        kind = getattr(transformers, tower.class_name)
        both = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        more["config"] = both.vision_config
        if hasattr(both, "projection_dim"):  # CLIP's image side has one too, which goes unused.
            both.vision_config.projection_dim = both.projection_dim
    module, report = kind.from_pretrained(
        source.folder,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        **more,
    )
    if module.main_input_name != "pixel_values":
        raise InvalidModel(f"The backbone {source.name} is not an image model.")
    missing = sorted(key for key in report["missing_keys"] if "mask_token" not in key)
    if absent := [key for key in missing if not key.startswith("pooler.")]:
        raise InvalidModel(f"The backbone {source.name} has no weights for {absent[0]}.")
    if as_classifier:
        return module, lambda output: output.logits.flatten(1)
    if tower:
        return module, attrgetter(tower.pooled)
    if missing:
        # A classifier's checkpoint has no pooler, and a random one would differ at each start.
        module.pooler = None
        return module, lambda output: output.last_hidden_state[:, 0]
    return module, lambda output: output.pooler_output.flatten(1)


def find_layers(module: nn.Module, source: Source) -> dict[str, Layer]:
    """Pair modules with checkpoint names by their weights, as libraries rename modules."""
    names_by_content = defaultdict(list)
    for path in source.weight_files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 - not a dict
                if key.endswith(".weight") and len(file.get_slice(key).get_shape()) > 1:
                    content = tensors_digest({"": file.get_tensor(key)})
                    names_by_content[content].append(key.removesuffix(".weight"))

    prefix = getattr(module, "base_model_prefix", "")
    layers = {}
    for module_path, child in module.named_modules():
        # Subclasses may transform their weight, and then adding a delta to it is not LoRA.
        if not (type(child) is nn.Linear or (type(child) is nn.Conv2d and child.groups == 1)):
            continue
        names = names_by_content[tensors_digest({"": child.weight})]
        bare_path = module_path.removeprefix(f"{prefix}.")
        if len(names) > 1:
            names = [name for name in names if name.removeprefix(f"{prefix}.") == bare_path]
        if len(names) == 1:
            bare = {names[0].removeprefix(f"{prefix}."), bare_path}
            aliases = bare | {f"{prefix}.{name}" for name in bare if prefix}
            shape = tuple(child.weight.shape)
            layers[names[0]] = Layer(names[0], module_path, shape, tuple(sorted(aliases)))
    return layers


def _timm_preprocessing(module: nn.Module) -> Preprocessing:
    from timm.data.config import resolve_data_config

    config = resolve_data_config(model=module)
    size = config["input_size"][-1]
    return Preprocessing(
        resize=int(size / config["crop_pct"]),
        view_size=size,
        input_size=size,
        keep_aspect=config["crop_mode"] != "squash",
        crop_offset="round",
        interpolation=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
    )


def transformers_preprocessing(source: Source) -> Preprocessing:
    from transformers import AutoImageProcessor

    try:
        config = AutoImageProcessor.from_pretrained(source.folder).to_dict()
    except (OSError, ValueError) as error:
        raise InvalidModel(
            f"The backbone {source.name} has no usable preprocessor_config.json."
        ) from error
    edge = config["size"].get("shortest_edge")
    resize = size = edge or config["size"]["height"]
    keep_aspect = edge is not None
    if config.get("crop_pct"):  # The ConvNeXt and ResNet processor, which squashes from 384 px up.
        keep_aspect = size < 384
        resize = int(size / config["crop_pct"]) if keep_aspect else size
    elif config.get("do_center_crop"):
        size = config["crop_size"]["height"]
    normalises = config.get("do_normalize")
    return Preprocessing.model_validate(
        {
            "resize": resize,
            "view_size": size,
            "input_size": size,
            "keep_aspect": keep_aspect,
            "interpolation": Image.Resampling(config["resample"]).name.lower(),
            "mean": config["image_mean"] if normalises else (0, 0, 0),
            "std": config["image_std"] if normalises else (1, 1, 1),
        }
    )
