import struct

import numpy as np
import pytest
from PIL import Image

from tests.support.pictures import encode, noise
from trustlora.errors import TooLarge
from trustlora.images.decode import EncodedImage

PICTURE = noise(800, 600)


def cost(data, enough_edge=None, max_pixels=10**8):
    """For each pixel of the picture."""
    return EncodedImage(data, max_pixels, enough_edge).cost() / (800 * 600)


def test_an_ordinary_image_costs_its_pixels_and_a_reduced_jpeg_fewer():
    jpeg = encode(PICTURE, "JPEG")
    assert 1 < cost(jpeg) == cost(encode(PICTURE, "BMP")) < 1.05
    assert 1 / 16 < cost(jpeg, 150) < 1 / 14


def test_a_jpeg_of_several_scans_costs_its_samples_however_it_is_reduced():
    plain = encode(PICTURE, "JPEG", subsampling=0)
    start = plain.index(b"\xff\xda")
    one_component_first = plain[:start] + b"\xff\xda\0\x08\1\1\0\0\x3f\0" + plain[start + 14 :]
    for data in (encode(PICTURE, "JPEG", subsampling=0, progressive=True), one_component_first):
        assert cost(data, 150) - cost(plain, 150) == pytest.approx(6 / 8)


def test_a_tiff_in_one_strip_costs_that_strip():
    options = {"compression": "packbits"}
    whole = cost(encode(PICTURE, "TIFF", strip_size=1 << 30, **options))
    assert cost(encode(PICTURE, "TIFF", **options)) < 1.1 < 1.5 < whole


def test_a_thin_image_costs_its_rows():
    assert cost(encode(Image.new("L", (1, 800 * 600)))) > 8


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_a_reader_with_frames_of_its_own_costs_more(kind):
    small = noise(160, 96)
    assert cost(encode(small, kind)) > 2 * cost(encode(small))


@pytest.mark.parametrize(
    ("options", "chunk"),
    [({}, b"VP8 "), ({"lossless": True}, b"VP8L"), ({"xmp": b"x"}, b"VP8X")],
    ids=str,
)
def test_a_webp_is_costed_without_its_reader(monkeypatch, options, chunk):
    data = encode(PICTURE, "WEBP", method=0, **options)
    assert data[12:16] == chunk
    with pytest.raises(TooLarge):
        cost(data, max_pixels=1000)
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("opened"))
    assert 2.5 < cost(data) < 2.7


def test_a_gif_is_costed_by_its_frame_and_nothing_is_allocated(monkeypatch):
    monkeypatch.setattr(Image.core, "fill", lambda *_: pytest.fail("allocated"))
    # The frame is larger than the screen, and its disposal method asks for a canvas.
    start = b"GIF89a\1\0\1\0\0\0\0!\xf9\4\x08\0\0\0\0,\0\0\0\0"
    assert 1 < cost(start + struct.pack("<HH", 800, 600) + b"\0\2\0;") < 1.05


def test_a_decoder_in_python_costs_its_copies():
    samples = np.zeros(800 * 600, np.uint8).tobytes()
    assert cost(b"P5 800 600 100 " + samples) == cost(b"P5 800 600 255 " + samples) + 1
