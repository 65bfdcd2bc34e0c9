"""The image side of CLIP and SigLIP, for the whole picture and for each patch.

A patch takes the last attention's value and output projections alone, with no mixing between
patches. That puts it in the space that the text side shares.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class ImageTower:
    """How to load and run the image encoder of one family of vision-language models."""

    class_name: str
    """Its class in transformers."""
    pooled: str
    """The field of its output that holds the picture's embedding."""
    with_patches: Callable[[Any, Tensor], tuple[Tensor, Tensor]]


def _clip(module: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    output, last = module(images, output_hidden_states=True), module.vision_model.encoder.layers[-1]
    patches = output.hidden_states[-2][:, 1:]
    patches = patches + last.self_attn.out_proj(last.self_attn.v_proj(last.layer_norm1(patches)))
    patches = patches + last.mlp(last.layer_norm2(patches))
    patches = module.visual_projection(module.vision_model.post_layernorm(patches))
    return output.image_embeds, patches


def _siglip(module: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """SigLIP's features and patches. Its last attention is the one that pools."""
    output, pool = module(images), getattr(module, "vision_model", module).head
    attention = pool.attention
    weight, bias = (part.chunk(3)[2] for part in (attention.in_proj_weight, attention.in_proj_bias))
    patches = attention.out_proj(functional.linear(output.last_hidden_state, weight, bias))
    return output.pooler_output, patches + pool.mlp(pool.layernorm(patches))


IMAGE_TOWERS = {
    "clip": ImageTower("CLIPVisionModelWithProjection", "image_embeds", _clip),
    "siglip": ImageTower("SiglipVisionModel", "pooler_output", _siglip),
}
"""By the `model_type` of a checkpoint that has both sides."""
