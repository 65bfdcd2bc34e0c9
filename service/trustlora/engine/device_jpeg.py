"""Decodes JPEGs with torchvision, which on CUDA is nvJPEG, and resizes them on the device.

Pictures of different sizes are copied onto one padded canvas, and two batched products with each
one's filter weights resize and crop them all. So a picture costs one kernel, its copy.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from trustlora.images.preprocess import Preprocessing

# About 200 MB in float32. A larger picture gets a canvas of its own.
_CANVAS_PIXELS = 1 << 24

warnings.filterwarnings("ignore", "The given buffer is not writable")
warnings.filterwarnings("ignore", "The image decoding and encoding capabilities of TorchVision")


def _triangle(x: Tensor) -> Tensor:
    return (1 - x).clamp(min=0)


def _cubic(x: Tensor) -> Tensor:
    """Keys' kernel with a = -0.5."""
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return torch.where(x < 1, near, far * (x < 2))


FILTERS: dict[str, Callable[[Tensor], Tensor]] = {"bilinear": _triangle, "bicubic": _cubic}
"""Pillow's filters that the device has, as functions of the distance from a pixel's centre."""


def decode_jpegs(files: Sequence[bytes], steps: Preprocessing, device: torch.device) -> Tensor:
    """JPEG files as 8-bit network inputs, `(n, size, size, 3)`. One bad file fails them all."""
    from torchvision.io import ImageReadMode, decode_jpeg

    encoded = [torch.frombuffer(file, dtype=torch.uint8) for file in files]
    if device.type == "cuda":
        # nvJPEG writes on a stream of its own, into memory that our last resize may still read.
        torch.cuda.current_stream().synchronize()
    pictures = decode_jpeg(encoded, ImageReadMode.RGB, device)
    views = torch.cat([_views(group, steps) for group in _by_canvas(pictures)])
    if (edge := steps.view_size) != steps.input_size:
        whole = torch.tensor([[(0.0, edge, edge)] * 2], device=views.device)
        views = _resize(views, whole, steps.input_size, steps.interpolation)
    return views.to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def _by_canvas(pictures: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """The pictures in order, in runs that each fit on one canvas."""
    start = height = width = 0
    for place, picture in enumerate(pictures):
        _, own_height, own_width = picture.shape
        height, width = max(height, own_height), max(width, own_width)
        if place > start and (place - start + 1) * height * width > _CANVAS_PIXELS:
            yield pictures[start:place]
            start, height, width = place, own_height, own_width
    yield pictures[start:]


def _views(pictures: Sequence[Tensor], steps: Preprocessing) -> Tensor:
    shapes = [picture.shape[1:] for picture in pictures]
    size = (len(pictures), 3, *map(max, zip(*shapes, strict=True)))
    canvas = pictures[0].new_zeros(size, dtype=torch.float32)
    for place, (picture, (height, width)) in enumerate(zip(pictures, shapes, strict=True)):
        canvas[place, :, :height, :width] = picture
    spans = [[(*steps.crop_span(edge, min(shape)), edge) for edge in shape] for shape in shapes]
    return _resize(canvas, canvas.new_tensor(spans), steps.view_size, steps.interpolation)


def _resize(canvas: Tensor, spans: Tensor, size: int, interpolation: str) -> Tensor:
    """Resizes as Pillow does: across, to whole levels, and then down.

    `spans` is `(n, 2, 3)`: down and across, where the crop starts and ends, and the picture's edge.
    """
    count, _, height, width = canvas.shape
    across = _weights(spans[:, 1], width, size, interpolation)
    narrowed = _to_levels(canvas.reshape(count, -1, width) @ across.mT)
    down = _weights(spans[:, 0], height, size, interpolation)
    return _to_levels(down[:, None] @ narrowed.view(count, 3, height, size))


def _weights(spans: Tensor, length: int, size: int, interpolation: str) -> Tensor:
    """`(n, size, length)`: each source pixel's share in each resized one. Padding has none."""
    start, end, edge = spans.T[..., None, None]
    step = (end - start) / size
    sources, targets = (torch.arange(n, device=spans.device) + 0.5 for n in (length, size))
    distances = (sources - start - targets[:, None] * step).abs() / step.clamp(min=1)
    weights = FILTERS[interpolation](distances) * (sources < edge)
    return weights / weights.sum(dim=2, keepdim=True)


def _to_levels(images: Tensor) -> Tensor:
    return (images + 0.5).floor().clamp(0, 255)
