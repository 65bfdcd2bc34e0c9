"""Decodes JPEGs with torchvision, which on CUDA is nvJPEG, and resizes them on the device."""

import warnings
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from trustlora.images.preprocess import Preprocessing

FILTERS = ("bilinear", "bicubic")
"""Those in which torch, with antialiasing, follows Pillow."""

# CUDA's antialiased resize keeps its filter in shared memory, which a much larger one overflows.
_MOST_REDUCTION = 24

warnings.filterwarnings("ignore", "The given buffer is not writable")
warnings.filterwarnings("ignore", "The image decoding and encoding capabilities of TorchVision")


def decode_jpegs(files: Sequence[bytes], steps: Preprocessing, device: torch.device) -> Tensor:
    """JPEG files as 8-bit network inputs, `(n, size, size, 3)`. One bad file fails them all."""
    from torchvision.io import ImageReadMode, decode_jpeg

    encoded = [torch.frombuffer(file, dtype=torch.uint8) for file in files]
    if device.type == "cuda":
        # nvJPEG writes on a stream of its own, into memory that our last resize may still read.
        torch.cuda.current_stream().synchronize()
    pictures = decode_jpeg(encoded, ImageReadMode.RGB, device)
    views = _to_levels(torch.cat([_view(picture, steps) for picture in pictures]))
    if steps.input_size != steps.view_size:
        views = _to_levels(_resize(views, steps.input_size, steps.input_size, steps))
    return views.permute(0, 2, 3, 1).contiguous()


def _view(picture: Tensor, steps: Preprocessing) -> Tensor:
    shorter = min(picture.shape[1:])
    (height, top), (width, left) = (steps.placement(edge, shorter) for edge in picture.shape[1:])
    source = picture[None]
    if shorter > _MOST_REDUCTION * min(height, width):
        size = (edge * _MOST_REDUCTION // 2 for edge in (height, width))
        source = functional.interpolate(source.float(), tuple(size), mode="area")
    resized = _resize(source, height, width, steps)
    return resized[..., top : top + steps.view_size, left : left + steps.view_size]


def _resize(images: Tensor, height: int, width: int, steps: Preprocessing) -> Tensor:
    """Resizes as Pillow does: across, to whole levels, and then down."""
    resize = partial(functional.interpolate, mode=steps.interpolation, antialias=True)
    across = resize(images.float(), (images.shape[2], width))
    return resize(_to_levels(across).float(), (height, width))


def _to_levels(images: Tensor) -> Tensor:
    return (images + 0.5).clamp(0, 255).to(torch.uint8)
