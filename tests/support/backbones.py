"""Tiny random backbones, saved and loaded by their own libraries."""

import timm
import torch
import transformers
from peft import LoraConfig, get_peft_model


def save_transformer(folder):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=28, patch_size=14
    )
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor(
        size={"shortest_edge": 32}, crop_size={"height": 28, "width": 28}
    ).save_pretrained(folder)
    return folder


def save_convnet(folder):
    torch.manual_seed(0)
    module = timm.create_model("test_resnet", zero_init_last=False)
    module(torch.randn(8, 3, 32, 32))  # Moves BatchNorm's statistics off their defaults.
    timm.models.save_for_hf(module, folder, safe_serialization=True)
    return folder


def load_plainly(folder):
    """The backbone as its library loads it, with none of our code."""
    if (folder / "preprocessor_config.json").exists():
        return transformers.AutoModel.from_pretrained(folder).eval()
    module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    module.reset_classifier(0)
    return module.eval()


def features_of(module, images):
    with torch.no_grad():
        output = module(images)
    return getattr(output, "pooler_output", output)


def targets(module):
    kinds = (torch.nn.Linear, torch.nn.Conv2d)
    return [name for name, child in module.named_modules() if type(child) in kinds]


def peft_adapter(backbone, out, seed=0, strength=0.05, **options):
    """Has PEFT make and save a random adapter. Returns PEFT's model."""
    torch.manual_seed(seed)
    module = load_plainly(backbone)
    options = {"r": 3, "lora_alpha": 6, "target_modules": targets(module)} | options
    model = get_peft_model(module, LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=strength)
    model.save_pretrained(out)
    return model.eval()


def adapter_files(folder):
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    return {"config": config.read_bytes(), "weights": weights.read_bytes()}
