"""An image's samples at the file's own depth, and their conversion to 8-bit RGB."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trustlora.images.rgb import tiles, to_rgb
from trustlora.images.sample_range import (
    Extent,
    ImageWarning,
    SampleRange,
    choose_range,
    usual_range,
)

Mode = Literal["L", "LA", "La", "RGB", "RGBA", "RGBa", "CMYK"]
"""Pillow's names for the channels, a letter each. A small `a` is premultiplied alpha."""

_16_BITS = SampleRange(white=2**16 - 1)


@dataclass(frozen=True)
class Samples:
    """An image's values, (H, W, channels), with what its file says of their meaning."""

    values: NDArray[Any]
    mode: Mode
    declared: SampleRange | None = None
    white_is_zero: bool = False
    blank: float | None = None
    """A value that stands for no data."""
    takes_high_byte: bool = False
    """Whether 16 bits are cut to 8 and not rounded, as Pillow does in colour PNGs and TIFFs.

    Models' fingerprints of such images depend on it.
    """
    info: dict[Any, Any] = field(default_factory=dict)
    """The metadata in which Pillow finds the orientation."""

    @cached_property
    def extent(self) -> Extent:
        return Extent.of(self.values[..., : self._colours], self.blank)

    def to_rgb(self, recorded: SampleRange | None) -> tuple[Image.Image, ImageWarning | None]:
        """The picture, for a model with the range `recorded`, and any doubt about its scale."""
        scale, warning = choose_range(self.extent, self.declared, recorded)
        if self.values.itemsize == 1:
            warning = None
        elif self.white_is_zero and warning == "nearly_black":
            warning = "nearly_white"
        scales = [scale] * self._colours
        if len(self.mode) > self._colours:
            scales.append(self._alpha_range(scale))
        height, width, _ = self.values.shape
        picture = Image.new("RGB", (width, height), None)
        for left, top, right, bottom in tiles(picture.size):
            tile = self.values[top:bottom, left:right]
            bands = [self._levels(tile[..., band], own) for band, own in enumerate(scales)]
            if self.white_is_zero:
                bands[0] = 255 - bands[0]
            part = Image.merge(self.mode, [Image.fromarray(band) for band in bands])
            picture.paste(to_rgb(part), (left, top))
        picture.info |= self.info
        return picture, warning

    @property
    def _colours(self) -> int:
        return len(self.mode.rstrip("Aa"))

    def _alpha_range(self, colour: SampleRange) -> SampleRange:
        """Opaque may be the colours' white, or that of the type of number."""
        extent = Extent.of(self.values[..., self._colours : self._colours + 1])
        is_shared = not extent.is_float and extent.top <= colour.white
        return colour if is_shared else usual_range(extent)

    def _levels(self, band: NDArray[Any], scale: SampleRange) -> NDArray[np.uint8]:
        if self.takes_high_byte and band.dtype == np.uint16 and scale == _16_BITS:
            return (band >> 8).astype(np.uint8)
        with np.errstate(all="ignore"):
            levels = band.astype(np.result_type(band, np.float32))
            levels -= scale.black
            # The factor is a whole number for the usual ranges, so it adds no error of its own.
            if scale.span > 255:
                levels /= scale.span / 255
            else:
                levels *= 255 / scale.span
            # Unlike `clip`, `fmax` also makes NaN black.
            return np.fmin(np.fmax(levels.round(), 0), 255).astype(np.uint8)


class SampleReader(NamedTuple):
    """An image file whose header has been read, and that gives `Samples`."""

    size: tuple[int, int]
    buffers: int
    """The bytes that `read` will allocate."""
    read: Callable[[], Samples]
