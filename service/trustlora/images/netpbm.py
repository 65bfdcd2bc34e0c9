"""The samples of a PGM, PPM or PFM file of more than 8 bits."""

import math

import numpy as np
from PIL import ImageFile

from trustlora.images.sample_range import SampleRange
from trustlora.images.samples import Mode, SampleReader, Samples

_16_BITS = 2**16 - 1


def open_wide_netpbm(image: ImageFile.ImageFile, data: bytes) -> SampleReader | None:
    """A reader for a file that Pillow has opened, or None if its 8 bits are all there is."""
    (tile,), (width, height) = image.tile, image.size
    has_maximum = tile.codec_name != "raw" and image.mode != "1"
    maximum = tile.args[-1] if has_maximum and isinstance(tile.args, tuple) else None
    mode: Mode = "RGB" if image.mode == "RGB" else "L"
    if data.startswith((b"P5", b"P6")) and (image.mode == "I" or maximum == _16_BITS):
        # Programs write 65535 for any 16-bit array, so that declares nothing.
        declared = None if maximum in (None, _16_BITS) else SampleRange(white=maximum)

        def view() -> Samples:
            values = np.frombuffer(data, ">u2", height * width * len(mode), tile.offset)
            return Samples(values.reshape(height, width, -1), mode, declared)

        return SampleReader(image.size, 0, view)
    if image.mode not in ("I", "F"):
        return None

    def load() -> Samples:
        values = np.atleast_3d(np.asarray(image))
        if image.mode == "F":
            return Samples(values, mode)
        # Pillow has scaled the text's numbers to 16 bits.
        declared = None if maximum == _16_BITS else SampleRange(white=_16_BITS)
        return Samples(values.astype(np.uint16), mode, declared)

    # Pillow's frame, and the two copies by which it becomes an array.
    return SampleReader(image.size, 12 * math.prod(image.size), load)
