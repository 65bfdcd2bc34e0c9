"""The one definition of what the network sees, shared by training, calibration and serving.

A picture first becomes a *view*: a square at the resolution that the model was trained on.
Augmentations and corruptions act on views. A view is then enlarged to the network's input size.
"""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from trustlora.images.sample_range import SampleRange

Pixels = NDArray[np.uint8]
"""RGB, channels last: one image (H, W, 3) or a batch (N, H, W, 3)."""

REDUCTION = "trustlora.reduction"
"""The key of a picture's `Reduction` in its `info`."""


class Reduction(NamedTuple):
    """The geometry of a picture that was decoded at a smaller size.

    `full_size` is its upright (width, height) before the reduction, `scale` the factor by which it
    shrank, and `origin` the (x, y) at which it starts in the result.
    """

    full_size: tuple[int, int]
    scale: float
    origin: tuple[float, float]


_Side = Annotated[int, Field(gt=0, le=4096)]
_Spread = Annotated[float, Field(gt=0)]


class Preprocessing(BaseModel):
    """A model's input transform: resize, centre crop, enlargement, and normalisation constants.

    `view` gives (view_size, view_size, 3) and `batch` gives (N, input_size, input_size, 3), both
    uint8. The network applies `mean` and `std` itself.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    resize: _Side
    """The shorter edge's length before the centre crop."""
    view_size: _Side
    input_size: _Side
    keep_aspect: bool = True
    crop_offset: Literal["floor", "round"] = "floor"
    """transformers floors an odd margin and timm rounds it, which shifts the crop by a pixel."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
    mean: tuple[float, float, float]
    std: tuple[_Spread, _Spread, _Spread]
    sample_range: SampleRange | None = Field(None, exclude_if=lambda found: found is None)
    """For decoding files of more than 8 bits that declare no range of their own."""

    def at_size(self, input_size: int, native_size: int | None = None) -> "Preprocessing":
        """The same transform for another input size and, if smaller, the training images' own."""
        if native_size is not None and native_size < input_size:
            # Small images have no margin to spare for a crop.
            resize = view_size = native_size
        else:
            resize, view_size = input_size * self.resize // self.view_size, input_size
        sizes = {"resize": resize, "view_size": view_size, "input_size": input_size}
        return Preprocessing.model_validate(self.model_dump() | sizes)

    def view(self, image: Image.Image) -> Pixels:
        """The picture resized and cropped at its centre: (view_size, view_size, 3)."""
        reduction = image.info.get(REDUCTION)
        if not isinstance(reduction, Reduction):
            reduction = Reduction(image.size, 1, (0, 0))
        (width, height), scale, (x, y) = reduction
        # Resampling only the cropped region keeps a 1x100,000 image from becoming gigabytes.
        left, right = self.crop_span(width, min(width, height))
        top, bottom = self.crop_span(height, min(width, height))
        size = (self.view_size, self.view_size)
        ends = min(x + right / scale, image.width), min(y + bottom / scale, image.height)
        return np.asarray(
            image.resize(size, self.filter, (x + left / scale, y + top / scale, *ends))
        )

    @property
    def enough_edge(self) -> int | None:
        """The shorter edge to which a picture can be reduced and still give nearly the same view.

        None if the filter aliases.
        """
        return None if self.interpolation in ("nearest", "box") else 2 * self.resize

    def enlarge(self, view: Pixels) -> Pixels:
        """A view at the network's size: (input_size, input_size, 3)."""
        if self.view_size == self.input_size:
            return view
        size = (self.input_size, self.input_size)
        return np.asarray(Image.fromarray(view).resize(size, self.filter))

    def batch(self, views: Iterable[Pixels]) -> Pixels:
        """Views enlarged and stacked: (N, input_size, input_size, 3)."""
        return np.stack([self.enlarge(view) for view in views])

    def crop_span(self, edge: int, shorter: int) -> tuple[float, float]:
        """Where the view starts and ends along one of a picture's edges, in its own pixels."""
        resized = self.resize * edge // shorter if self.keep_aspect else self.resize
        margin = max(resized - self.view_size, 0)
        start = margin // 2 if self.crop_offset == "floor" else round(margin / 2)
        return start * edge / resized, min((start + self.view_size) * edge / resized, edge)

    @property
    def filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]
