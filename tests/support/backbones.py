"""Tiny random backbones, saved and loaded by their own libraries."""

import string

import numpy as np
import timm
import tokenizers
import torch
import transformers
from peft import LoraConfig, get_peft_model
from sklearn.linear_model import LogisticRegression

from tests.support import pictures

_TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28}
_PROCESSOR = transformers.BitImageProcessor(
    size={"shortest_edge": 32}, crop_size={"height": 28, "width": 28}
)


def save_transformer(folder):
    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(**_TINY)).save_pretrained(folder)
    _PROCESSOR.save_pretrained(folder)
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


def save_classifier(kind, folder, labels):
    """With its head fitted to the colour pictures. Returns its library's own softmax for images."""
    torch.manual_seed(0)
    module, head, transform = (
        _timm_classifier(labels) if kind == "timm" else _hf_classifier(kind, labels)
    )

    def logits_of(images):
        with torch.no_grad():
            output = module(transform(images))
        return getattr(output, "logits", output)

    random, seen = np.random.default_rng(99), []
    truth = np.arange(150) % len(labels)
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numpy())):
        logits_of([pictures.known(labels[number], random) for number in truth])
    scale = seen[0].std()
    probe = LogisticRegression(max_iter=1000).fit(seen[0] / scale, truth)
    weights = {"weight": probe.coef_ / scale, "bias": probe.intercept_}
    head.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    if kind == "timm":
        config = {"label_names": labels}
        timm.models.save_for_hf(module, folder, model_config=config, safe_serialization=True)
    else:
        module.save_pretrained(folder)
        _PROCESSOR.save_pretrained(folder)
    return lambda images: logits_of(images).softmax(-1).numpy()


def _timm_classifier(labels):
    size = {"input_size": (3, 32, 32), "crop_pct": 1.0}
    module = timm.create_model(
        "test_resnet", num_classes=len(labels), zero_init_last=False, pretrained_cfg_overlay=size
    ).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=module))
    return module, module.fc, lambda images: torch.stack([transform(image) for image in images])


def _hf_classifier(kind, labels):
    names = {"id2label": dict(enumerate(labels))}
    if kind == "dinov2":  # Its head reads more than the pooled output.
        module = transformers.Dinov2ForImageClassification(
            transformers.Dinov2Config(**_TINY, **names)
        )
        head = module.classifier
    else:
        config = transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic", **names
        )
        module = transformers.ResNetForImageClassification(config)
        head = module.classifier[1]
    return module.eval(), head, lambda images: _PROCESSOR(images, return_tensors="pt").pixel_values


def save_vision_language(kind, folder):
    """`clip` or `siglip`, with a tokenizer of single letters."""
    torch.manual_seed(0)
    letters = [*string.ascii_lowercase, *string.digits, "."]
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<unk>", "<start>", "<end>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    marks = {"unk_token": "<unk>", "eos_token": "<end>", "pad_token": "<end>"}
    sizes = {**_TINY, "intermediate_size": 64}
    text = sizes | {"vocab_size": len(words), "max_position_embeddings": 40}
    text |= {f"{name}_token_id": vocabulary["<end>"] for name in ("bos", "eos", "pad")}
    sides = {"text_config": text, "vision_config": sizes | {"patch_size": 7}}
    if kind == "clip":
        tokenizer = transformers.CLIPTokenizer(vocabulary, [], bos_token="<start>", **marks)
        module = transformers.CLIPModel(transformers.CLIPConfig(**sides, projection_dim=24))
        _PROCESSOR.save_pretrained(folder)
    else:
        splitter = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
        splitter.normalizer = tokenizers.normalizers.Lowercase()
        splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        ending = [("<end>", vocabulary["<end>"])]
        splitter.post_processor = tokenizers.processors.TemplateProcessing("$A <end>", None, ending)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, **marks)
        module = transformers.SiglipModel(transformers.SiglipConfig(**sides))
        module.logit_bias.data.fill_(-2)
        transformers.SiglipImageProcessor(size={"height": 28, "width": 28}).save_pretrained(folder)
    module.logit_scale.data.fill_(3.5)
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
