"""A batch's images as one tensor on the device, wherever each is decoded."""

import io
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

import numpy as np
import torch
from PIL.Image import fromarray
from torch import Tensor
from torch.nn import functional

from trustlora.datasets.samples import shipped_photo
from trustlora.engine.device_jpeg import FILTERS, decode_jpegs
from trustlora.engine.transfer import Transfer
from trustlora.errors import TrustLoraError
from trustlora.images.decode import decode
from trustlora.images.preprocess import Pixels, Preprocessing
from trustlora.monitoring.near_copies import THUMBNAIL_SIDE

Image = Pixels | bytes | memoryview
"""The network's input, or a plain JPEG that the device is to decode."""

_MOST_GAP = 1.5

_log = logging.getLogger(__name__)


def gather(
    images: Sequence[Image], steps: Preprocessing, transfer: Transfer, errors: dict[int, Exception]
) -> Tensor:
    """The batch's pixels, (n, size, size, 3). A damaged file adds to `errors`, and is black."""
    ready = {place: image for place, image in enumerate(images) if isinstance(image, np.ndarray)}
    # torchvision reads any buffer, so a file in a front end's memory is not copied.
    files = {place: cast(bytes, own) for place, own in enumerate(images) if place not in ready}
    rows: dict[int, Tensor] = {}
    if files:
        try:
            decoded = decode_jpegs(list(files.values()), steps, transfer.device)
            if not ready:
                return decoded
            rows = dict(zip(files, decoded, strict=True))
        except RuntimeError as error:
            _log.debug("A batch of JPEGs is left to Pillow: %s", error)
            for place, file in files.items():
                try:
                    picture = decode(bytes(file), None)
                    ready[place] = steps.enlarge(steps.view(picture))
                except TrustLoraError as refusal:
                    errors[place] = refusal
                    ready[place] = np.zeros((steps.input_size, steps.input_size, 3), np.uint8)
    uploaded = transfer.upload([ready[place] for place in sorted(ready)])
    if not rows:
        return uploaded
    rows |= dict(zip(sorted(ready), uploaded, strict=True))
    return torch.stack([rows[place] for place in range(len(images))])


def thumbnails(pixels: Tensor) -> Tensor:
    """The mean colours of a coarse grid, (n, 8, 8, 3), by which near-copies are recognised.

    They are made here because the host never sees the pixels of a JPEG that the device decodes.
    """
    cells = functional.adaptive_avg_pool2d(pixels.permute(0, 3, 1, 2).float(), THUMBNAIL_SIDE)
    return cells.round().to(torch.uint8).permute(0, 2, 3, 1)


def why_not_on_device(steps: Preprocessing, device: torch.device) -> str | None:
    """Why the device cannot decode this model's JPEGs, found by trying a photo both ways."""
    if steps.interpolation not in FILTERS or steps.resize < steps.view_size:
        return f"torch cannot resize as this model does ({steps.interpolation})."
    try:
        gap = _gap_to_pillow(shipped_photo("rocket.jpg").read_bytes(), steps, device)
    except (ImportError, RuntimeError) as error:
        return f"torchvision cannot decode JPEGs on {device.type}: {str(error).splitlines()[0]}"
    return f"its pixels are {gap:.1f} levels from Pillow's on average." if gap > _MOST_GAP else None


def least_subsampled_edge(steps: Preprocessing, device: torch.device) -> int:
    """The shorter edge under which a JPEG with subsampled colour must be left to Pillow.

    Pillow interpolates such colour, and nvJPEG as torchvision sets it up repeats each sample.
    That shows unless the picture is then halved at least. Most photos have too little colour
    detail to tell the two apart, so the probe has another colour in each sample.
    """
    cells = np.random.default_rng(0).integers(64, 192, (steps.resize, steps.resize, 3), np.uint8)
    probe = cells.repeat(2, 0).repeat(2, 1)[: steps.resize, : steps.resize]
    fromarray(probe).save(file := io.BytesIO(), "JPEG", quality=95, subsampling="4:2:0")
    with suppress(RuntimeError):
        if _gap_to_pillow(file.getvalue(), steps, device) <= _MOST_GAP:
            return 0
    return 2 * steps.resize


def _gap_to_pillow(jpeg: bytes, steps: Preprocessing, device: torch.device) -> float:
    """The mean difference between the two decoders' inputs, in levels."""
    ours = decode_jpegs([jpeg], steps, device)[0].cpu().numpy()
    return float(np.abs(ours.astype(int) - steps.enlarge(steps.view(decode(jpeg)))).mean())
