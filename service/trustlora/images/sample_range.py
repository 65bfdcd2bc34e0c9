"""Which values are black and white in an image of more than 8 bits a sample.

The file's own word comes first, then the range that `fit` found in the model's images, and then
the usual range for the type of number.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, model_validator

ImageWarning = Literal["nearly_black", "nearly_grey", "nearly_white", "out_of_range"]
"""Why to doubt that an image was read on the scale that it was written on."""

_STRAY_SHARE = 0.001
_MOST_MEASURED_EDGE = 512
# Resampling and dark-frame subtraction take values a little past either end of their range.
_OVERSHOOT = 1 / 4
# An image that stays this near zero is suspect. On a guess, that must catch 14 bits in 16.
_FAINT_IF_GUESSED, _FAINT_IF_KNOWN = 1 / 4, 1 / 16
# Floats and long integers are containers for any of these.
_USUAL_WHITES = (1, 2**8 - 1, 2**16 - 1, 2**24 - 1, 2**32 - 1)


class Extent(NamedTuple):
    """Where an image's values lie, less its stray pixels."""

    dtype: np.dtype[Any]
    bottom: float
    middle: float
    top: float

    @classmethod
    def of(cls, values: NDArray[Any], blank: float | None = None) -> Self:
        """Measures an image, (H, W, channels). `blank` is a value that stands for no data."""
        down, across = (math.ceil(edge / _MOST_MEASURED_EDGE) for edge in values.shape[:2])
        some = values[::down, ::across].reshape(-1, values.shape[2])
        some = some[(np.isfinite(some) & (some != blank)).all(1)]
        # Zero is the same on every scale, and a few bright objects on it are not stray.
        if not len(some := some[some.any(1)]):
            return cls(values.dtype, 0, 0, 0)
        lows, highs = np.sort(some.min(1)), np.sort(some.max(1))
        stray = min(math.ceil(_STRAY_SHARE * len(some)), (len(some) - 1) // 2)
        return cls(values.dtype, *map(float, (lows[stray], highs[len(some) // 2], highs[~stray])))

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"


class SampleRange(BaseModel):
    """The values that stand for black and white, in images of floats or in those of integers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    black: float = 0
    white: float
    is_float: bool = False

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if not self.black < self.white:
            raise ValueError("black must be less than white")
        return self

    @property
    def span(self) -> float:
        return self.white - self.black

    def holds(self, value: float) -> bool:
        return self.black - _OVERSHOOT * self.span <= value <= self.white + _OVERSHOOT * self.span

    def is_faint(self, extent: Extent, share: float) -> bool:
        """Whether an image uses less than `share` of this range, counted from zero."""
        if self.black < 0:
            return max(extent.top, -extent.bottom) < share * self.white
        return extent.top - self.black < share * self.span

    def __str__(self) -> str:
        return f"{self.black:,.10g} to {self.white:,.10g}"


def usual_range(extent: Extent) -> SampleRange:
    """The range that such values most often have, where nothing declares one."""
    whites: Sequence[float] = _USUAL_WHITES
    if not extent.is_float:
        limits = np.iinfo(extent.dtype)
        if extent.bottom < limits.min / 64:
            return SampleRange(black=limits.min, white=limits.max)
        shorter = [white for white in whites[1:] if white < limits.max and limits.bits > 16]
        whites = [*shorter, limits.max]
    white = next((white for white in whites if extent.top <= 2 * white), whites[-1])
    # Values that are lower still mark missing data.
    is_centred = -2 * white <= extent.bottom < -_OVERSHOOT * white
    return SampleRange(black=-white * is_centred, white=white, is_float=extent.is_float)


def choose_range(
    extent: Extent, declared: SampleRange | None, recorded: SampleRange | None
) -> tuple[SampleRange, ImageWarning | None]:
    """The range to read an image on, given its file's and its model's, and any doubt about it."""
    if declared:
        chosen, faint = declared, _FAINT_IF_KNOWN
    elif recorded and recorded.is_float == extent.is_float:
        if not recorded.holds(extent.middle) and extent.top:
            return usual_range(extent), "out_of_range"  # Most of it would be clipped.
        chosen, faint = recorded, _FAINT_IF_KNOWN
    else:
        chosen, faint = usual_range(extent), _FAINT_IF_GUESSED
    if chosen.is_faint(extent, faint):
        return chosen, "nearly_grey" if chosen.black < -chosen.white / 2 else "nearly_black"
    return chosen, None if chosen.holds(extent.top) else "out_of_range"


def describe_warning(warning: ImageWarning, names: Sequence[object]) -> str:
    """A note for people on the images, named here, that got a warning."""
    which = f"{names[0]} is" if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more are"
    state = "beyond the model's range" if warning == "out_of_range" else warning.replace("_", " ")
    return (
        f"{which} {state}, and may be on another scale, such as 12 bits in a 16-bit file. "
        "Scale such images to their file's full range, or fit a model on them alone."
    )


def common_range(extents: Sequence[Extent]) -> SampleRange | None:
    """One range for a data set's images, or None where each would be read on it anyway."""
    floats = [extent for extent in extents if extent.is_float]
    if 2 * len(floats) > len(extents):
        extents = floats
    elif not (extents := [extent for extent in extents if not extent.is_float]):
        return None
    odd = len(extents) // 50  # A few files from another camera do not decide.
    bottom = sorted(extent.bottom for extent in extents)[odd]
    brightest = sorted(extents, key=lambda extent: extent.top)[~odd]
    found = _range_around(brightest._replace(bottom=bottom))
    is_plain = all(extent.dtype.kind == "u" and extent.dtype.itemsize == 2 for extent in extents)
    return None if is_plain and found == SampleRange(white=2**16 - 1) else found


def _range_around(extent: Extent) -> SampleRange:
    usual, spread = usual_range(extent), extent.top - extent.bottom
    if not 0 < spread < 2**64:
        return usual
    black: float
    white: float
    if extent.top <= 0 or spread < extent.top / 8:
        # A narrow band far from zero, as a thermal camera gives, would have few levels left.
        black, white = extent.bottom - spread / 4, extent.top + spread / 4
    elif usual.holds(extent.top) and not usual.is_faint(extent, _FAINT_IF_GUESSED):
        return usual
    else:
        white = _power_of_two(extent.top + (not extent.is_float))
        white = white if extent.is_float and white < 256 else max(white, 256) - 1
        black = -_power_of_two(-extent.bottom) if extent.bottom < -white / 16 else 0
    return SampleRange(black=black, white=white, is_float=extent.is_float)


def _power_of_two(at_least: float) -> float:
    return 2.0 ** math.ceil(math.log2(at_least))
