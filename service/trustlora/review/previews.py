"""A kept picture at a size, and in a format, that any browser shows."""

import io
import threading

from trustlora.images.decode import decode
from trustlora.images.sample_range import SampleRange

# These are outside the decoder pool's budget, so one large image is decoded at a time.
_DECODING = threading.Lock()


def preview(content: bytes, size: int, sample_range: SampleRange | None) -> bytes:
    """An upright JPEG whose longer edge is at most `size`, on a model's `sample_range`."""
    with _DECODING:
        picture = decode(content, None, size, sample_range)
        picture.thumbnail((size, size))
    picture.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return file.getvalue()
