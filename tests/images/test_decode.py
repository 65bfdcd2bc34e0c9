import contextlib
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from tests.support.pictures import encode, noise
from trustlora.errors import InvalidImage, TooLarge
from trustlora.images.decode import decode

PICTURE = noise(40, 24)
UPRIGHT = np.asarray(PICTURE)
# How a camera stores the picture under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.transpose(1, 0, 2),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(UPRIGHT, -1),
}


def pixels(data):
    return np.asarray(decode(data)).astype(int)


def raw_png(width, height, depth, colour_type, rows, transparent=None):
    """Pillow cannot write every bit depth."""
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))]
    if transparent:
        chunks.append((b"tRNS", struct.pack(f">{len(transparent)}H", *transparent)))
    chunks += [(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks
    )


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(("kind", "tolerance"), [("PNG", 0), ("TIFF", 0), ("JPEG", 3), ("WEBP", 0)])
def test_every_exif_orientation_comes_out_upright(orientation, kind, tolerance):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100, "subsampling": 0} if tolerance else {"lossless": True}
    data = encode(Image.fromarray(STORED[orientation]), kind, exif=exif, **options)
    assert np.abs(pixels(data) - UPRIGHT).mean() <= tolerance


def test_damaged_exif_is_ignored():
    assert (pixels(encode(PICTURE, exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")) == UPRIGHT).all()


@pytest.mark.parametrize("hidden", [0, 77])
@pytest.mark.parametrize("form", ["RGBA", "LA", "palette", "gif", "rgb key", "grey key", "16 key"])
def test_what_lies_under_full_transparency_is_white(form, hidden):
    if form in ("RGBA", "LA"):
        row = np.array(
            [[[hidden] * (len(form) - 1) + [0], [9] * (len(form) - 1) + [255]]], np.uint8
        )
        data = encode(Image.fromarray(row))
    elif form in ("palette", "gif"):
        image = Image.frombytes("P", (2, 1), b"\0\1")
        image.putpalette([hidden] * 3 + [9] * 3)
        data = encode(image, "GIF" if form == "gif" else "PNG", transparency=0)
    elif form == "rgb key":
        data = raw_png(2, 1, 8, 2, [bytes([hidden] * 3 + [9] * 3)], [hidden] * 3)
    elif form == "grey key":
        data = raw_png(2, 1, 8, 0, [bytes([hidden, 9])], [hidden])
    else:
        data = raw_png(2, 1, 16, 0, [struct.pack(">2H", hidden * 257, 9 * 257)], [hidden * 257])
    assert pixels(data).tolist() == [[[255] * 3, [9] * 3]]


def test_transparent_colours_at_other_bit_depths():
    assert pixels(raw_png(2, 1, 4, 0, [b"\x51"], [5]))[0, :, 0].tolist() == [255, 17]
    assert pixels(raw_png(2, 1, 2, 0, [b"\x60"], [1]))[0, :, 0].tolist() == [255, 170]
    row = struct.pack(">6H", *[0x1234] * 3, *[0x0909] * 3)
    assert pixels(raw_png(2, 1, 16, 2, [row], [0x1234] * 3))[0, :, 0].tolist() == [255, 9]


@pytest.mark.parametrize(
    ("kind", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2")]
)
def test_a_16_bit_ramp_matches_its_8_bit_twin(kind, dtype):
    ramp = np.linspace(0, 65535, 1024).reshape(4, 256)
    wide = pixels(encode(Image.fromarray(ramp.astype(dtype)), kind))
    twin = pixels(encode(Image.fromarray((ramp // 256).astype(np.uint8))))
    assert np.abs(wide - twin).max() <= 1


@pytest.mark.parametrize("top", [1, 255, 65535])
def test_float_grey_is_scaled_from_its_likely_range(top):
    ramp = np.array([[0, top / 5, top]], np.float32)
    assert pixels(encode(Image.fromarray(ramp), "TIFF"))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *[("JPEG", mode) for mode in ("RGB", "L", "CMYK")],
        *[("PNG", mode) for mode in ("1", "L", "LA", "P", "RGBA")],
        *[("TIFF", mode) for mode in ("CMYK", "YCbCr", "LAB", "1")],
        *[(kind, "RGB") for kind in ("WEBP", "BMP", "GIF", "PPM", "AVIF", "HEIF")],
    ],
)
def test_every_ordinary_mode_decodes_to_the_same_picture(kind, mode):
    stored = noise(160, 96).convert(mode)
    image = decode(encode(stored, kind))
    assert (image.mode, image.size) == ("RGB", (160, 96))
    assert np.abs(np.asarray(image, int) - np.asarray(stored.convert("RGB"))).mean() < 12


def test_an_animation_gives_its_first_frame():
    frames = [Image.new("RGB", (4, 4), colour) for colour in ("red", "blue")]
    data = encode(frames[0], "GIF", save_all=True, append_images=frames[1:])
    assert pixels(data)[0, 0].tolist() == [255, 0, 0]


def test_too_many_pixels_are_refused_before_decoding(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    monkeypatch.setattr(Image.core, "fill", lambda *_: pytest.fail("allocated"))
    size = struct.pack("<HH", 60_000, 60_000)
    # This disposal method makes Pillow fill a whole frame as it opens the file.
    gif = b"GIF89a" + size + b"\0\0\0!\xf9\4\x08\0\0\0\0,\0\0\0\0" + size + b"\0\2\0;"
    for data in (raw_png(50_000, 50_000, 8, 0, [b""]), gif):
        with pytest.raises(TooLarge, match="120,000,000 pixels"):
            decode(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"hello", "known format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "known format"),
        (encode(noise(200, 200), "JPEG")[:1500], "truncated"),
    ],
    ids=["empty", "text", "postscript", "truncated"],
)
def test_a_bad_image_names_its_cause(data, cause):
    with pytest.raises(InvalidImage, match=cause):
        decode(data)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["PNG", "JPEG", "GIF", "TIFF", "BMP", "WEBP", "PPM"]),
    st.lists(st.tuples(st.integers(0, 199), st.integers(0, 255)), min_size=1, max_size=5),
)
def test_damaged_bytes_give_an_image_or_our_own_error(kind, damage):
    file = io.BytesIO(encode(PICTURE, kind))
    for position, value in damage:
        file.getbuffer()[position] = value
    with contextlib.suppress(InvalidImage, TooLarge):
        assert decode(file.getvalue(), max_pixels=10**6).mode == "RGB"
