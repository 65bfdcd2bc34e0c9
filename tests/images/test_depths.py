"""One picture in every depth and layout, and the scale on which each is read."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.images.test_decode import STORED, UPRIGHT
from tests.support.deep_images import chunk, netpbm, packed_tiff, png, spread, tiff
from tests.support.pictures import encode, noise
from trustlora.images import rgb
from trustlora.images.decode import EncodedImage, decode, file_type, image_warning
from trustlora.images.sample_range import SampleRange, common_range

COLOUR = np.asarray(noise(37, 21))
GREY = COLOUR[..., 1]
TWELVE_BITS = SampleRange(white=4095)
INTEGERS = [kind + size for kind in "ui" for size in "1248"]
# A type, and the black and white that programs use in it.
SCALES = [
    *[(own, np.iinfo(own).min, np.iinfo(own).max) for own in INTEGERS],
    *[("i2", 0, 32767), ("i4", 0, 2**31 - 1), ("i4", 0, 65535), ("i8", 0, 255), ("f2", 0, 1)],
    *[(own, *ends) for own in ("f4", "f8") for ends in ((0, 1), (-1, 1), (0, 255), (0, 65535))],
]


def assert_reads_as(data, levels, recorded=None, warning=None):
    picture = decode(data, sample_range=recorded)
    assert picture.mode == "RGB"
    assert picture.size == levels.shape[1::-1]
    assert np.abs(np.asarray(picture, int) - np.atleast_3d(levels)).max() <= 1
    assert image_warning(picture) == warning


@settings(max_examples=200)
@given(st.data())
def test_a_tiff_of_any_type_and_layout_gives_the_picture(data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    dtype, black, white = one_of(*SCALES)
    photometric = one_of("minisblack", "miniswhite", "rgb")
    levels = COLOUR if photometric == "rgb" else GREY
    stored = 255 - levels if photometric == "miniswhite" else levels
    options = {"photometric": photometric, "byteorder": one_of("<", ">")}
    if extra := one_of(None, None, "unassalpha", "assocalpha", "unspecified"):
        stored = np.dstack([stored, np.full_like(GREY, 0 if extra == "unspecified" else 255)])
        options["extrasamples"] = [extra]
    if stored.ndim == 3:
        options["planarconfig"] = one_of("contig", "separate")
        stored = np.moveaxis(stored, 2, 0) if options["planarconfig"] == "separate" else stored
    options["compression"] = one_of(None, "lzw", "zlib", "packbits", "zstd", "lzma")
    if options["compression"] in ("lzw", "zlib") and dtype not in ("u8", "i8"):
        options["predictor"] = one_of(False, True)
    options |= one_of({}, {"rowsperstrip": 4}, {"tile": (16, 16)}, {"bigtiff": True})
    assert_reads_as(tiff(spread(stored, white, black, dtype), **options), levels)


@given(
    st.integers(9, 31), st.sampled_from("<>"), st.sampled_from(["rgb", "minisblack", "miniswhite"])
)
def test_packed_samples_are_read_at_their_declared_depth(bits, order, photometric):
    bits += bits in (16, 24)
    levels = COLOUR if photometric == "rgb" else GREY
    values = spread(255 - levels if photometric == "miniswhite" else levels, 2**bits - 1, 0, int)
    file = packed_tiff(values, bits, byteorder=order, photometric=photometric)
    assert_reads_as(file, levels, SampleRange(white=300))


@given(st.integers(9, 16), st.sampled_from([GREY, COLOUR]))
def test_a_depth_that_a_16_bit_file_declares_beats_the_models(bits, levels):
    white = 2**bits - 1
    values, count = spread(levels, white), 1 + 2 * (levels.ndim == 3)
    files = [
        netpbm(values, white),
        png(spread(levels, 65535), chunk(b"sBIT", bytes([bits] * count))),
        tiff(values, extratags=[(281, "H", count, (white,) * count)]),
        tiff(values, extratags=[(341, "H", 1, white)]),
        tiff(values, description=f'<OME><Pixels ID="0" SignificantBits="{bits}"/></OME>'),
    ]
    if bits <= 14:  # At 15, that cannot be told from a dark picture which follows the standard.
        files.append(png(values, chunk(b"sBIT", bytes([bits] * count))))
    for file in files:
        assert_reads_as(file, levels, SampleRange(white=300) if bits < 16 else None)


def test_a_dark_png_that_follows_the_standard_is_not_brightened():
    dark = GREY // 20
    file = png(spread(dark, 4095) << 4, chunk(b"sBIT", b"\x0c"))
    assert_reads_as(file, dark, TWELVE_BITS, "nearly_black")


@pytest.mark.parametrize(("black", "white", "dtype"), [(-40, 120, "f4"), (-1024, 3071, "i2")])
def test_a_stated_range_is_followed(black, white, dtype):
    levels, code = GREY // 2 + 60, np.dtype(dtype).char
    tags = [(340, code, 1, black), (341, code, 1, white)]
    assert_reads_as(tiff(spread(levels, white, black, dtype), extratags=tags), levels)


def test_tags_that_are_only_statistics_or_plainly_wrong_are_passed_over():
    levels = GREY // 2 + 9
    floats, integers = spread(levels, 1, 0, "f4"), spread(levels, 65535)
    statistics = [(340, "f", 1, floats.min()), (341, "f", 1, floats.max())]
    assert_reads_as(tiff(floats, extratags=statistics), levels)
    for top in (int(integers.max()), 255):
        assert_reads_as(tiff(integers, extratags=[(281, "H", 1, top)]), levels)
    whole_type = tiff(spread(levels, 4095), extratags=[(281, "H", 1, 65535)])
    assert_reads_as(whole_type, levels, TWELVE_BITS)


@given(
    st.sampled_from([1, 255, 65535]),
    st.sampled_from([1.02, 256, 1e6, -1, -9999, 3e38, np.inf, -np.inf, np.nan]),
    st.sampled_from([GREY, COLOUR]),
    st.integers(0, 20),
)
def test_a_stray_pixel_changes_only_itself(white, stray, levels, place):
    values, expected = spread(levels, white, 0, "f4"), levels.copy()
    values[place, place] = stray
    expected[place, place] = np.clip(np.nan_to_num(stray / white * 255), 0, 255)
    assert_reads_as(tiff(values), expected)


def test_a_small_object_on_black_and_a_wide_area_of_no_data_keep_the_scale():
    sparse = np.zeros((200, 200), np.uint8)
    sparse[:3, :3] = 140
    assert_reads_as(tiff(sparse.astype("f4")), sparse)
    values, levels = spread(GREY, 1, 0, "f4"), GREY.copy()
    values[:9], levels[:9] = -9999, 0
    assert_reads_as(tiff(values), levels)
    values[:9], levels[:9] = 9999, 255
    assert_reads_as(tiff(values, extratags=[(42113, "s", 0, "9999")]), levels)


@pytest.mark.parametrize("levels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("write", [png, tiff, netpbm])
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_an_undeclared_depth_is_the_models_or_is_warned_of(bits, write, levels):
    file = write(spread(levels, 2**bits - 1))
    assert_reads_as(file, levels / 2 ** (16 - bits), None, "nearly_black")
    assert_reads_as(file, levels, SampleRange(white=2**bits - 1))
    assert_reads_as(write(spread(levels, 65535)), levels)


def test_other_doubts_about_the_scale():
    assert_reads_as(png(spread(GREY, 65535)), GREY, TWELVE_BITS, "out_of_range")
    assert_reads_as(png(spread(GREY, 6143)), (GREY * 1.5).clip(0, 255), TWELVE_BITS, "out_of_range")
    assert_reads_as(tiff(spread(GREY, 1, 0, "f4")), GREY, TWELVE_BITS)
    negative = tiff(spread(GREY, 4095), photometric="miniswhite")
    assert_reads_as(negative, 255 - GREY / 16, None, "nearly_white")
    assert image_warning(decode(tiff(spread(GREY, 3000, -3000, "i2")))) == "nearly_grey"
    assert_reads_as(encode(Image.fromarray(GREY // 50)), GREY // 50, TWELVE_BITS)


@pytest.mark.parametrize("write", [png, tiff])
@pytest.mark.parametrize("channels", [3, 4])
def test_16_bit_colour_has_exactly_the_pixels_that_pillow_gives(write, channels):
    file = write(np.random.default_rng(0).integers(0, 65536, (9, 8, channels), np.uint16))
    assert decode(file).tobytes() == rgb.to_rgb(Image.open(io.BytesIO(file))).tobytes()


@pytest.mark.parametrize(
    ("white", "opaque", "dtype"), [(4095, 4095, "u2"), (4095, 65535, "u2"), (255, 1, "f4")]
)
def test_alpha_is_laid_over_white_on_either_scale(monkeypatch, white, opaque, dtype):
    monkeypatch.setattr(rgb, "_TILE_PIXELS", 30)
    alpha = GREY[::-1, :, None]
    values = np.dstack([spread(COLOUR, white, 0, dtype), spread(alpha, opaque, 0, dtype)])
    expected = COLOUR * (alpha / 255) + 255 - alpha
    assert_reads_as(tiff(values, extrasamples=["unassalpha"]), expected, TWELVE_BITS)


def test_the_remaining_deep_forms():
    ink = np.dstack([255 - COLOUR, np.zeros_like(GREY)])
    assert_reads_as(tiff(spread(ink, 65535), photometric="separated"), COLOUR, TWELVE_BITS)
    assert_reads_as(encode(Image.fromarray(spread(GREY, 1, 0, "f4")), "PPM"), GREY)
    for maximum in (4095, 65535):
        text = f"P2 37 21 {maximum} " + " ".join(map(str, spread(GREY, 4095).flat)) + "\n"
        assert_reads_as(text.encode(), GREY, TWELVE_BITS)
    assert_reads_as(png(spread(COLOUR, 65535))[:-12], COLOUR)  # With no IEND.
    assert file_type(tiff(spread(COLOUR, 1, 0, "f4"))) == ("image/tiff", ".tiff")


@pytest.mark.parametrize("orientation", STORED)
def test_a_deep_image_comes_out_upright(orientation):
    exif, values = Image.Exif(), spread(STORED[orientation], 65535)
    exif[0x0112] = orientation
    assert_reads_as(tiff(values, extratags=[(274, "H", 1, orientation)]), UPRIGHT)
    assert_reads_as(png(values, chunk(b"eXIf", exif.tobytes()[6:])), UPRIGHT)


def found_in(files):
    return common_range([EncodedImage(file, None, None).undeclared_extent() for file in files])


@pytest.mark.parametrize(
    ("black", "white", "dtype", "expected"),
    [
        (0, 3100, "u2", (0, 4095)),
        (0, 780, "u2", (0, 1023)),
        (0, 200, "u2", (0, 255)),
        (0, 200_000, "u4", (0, 2**18 - 1)),
        (-1000, 3000, "i2", (-1024, 4095)),
        (-32768, 32767, "i2", (-32768, 32767)),
        (0, 0.6, "f4", (0, 1)),
        (0, 3100, "f4", (0, 4095)),
        (0, 0.01, "f4", (0, 1 / 64)),
    ],
)
def test_a_data_sets_range_is_found_despite_dark_frames_and_an_odd_file(
    black, white, dtype, expected
):
    files = [tiff(spread(GREY // n, white, black, dtype)) for n in (1, 2, 9)] * 20
    odd = tiff(spread(GREY, 65535, 0, dtype if dtype != "i2" else "u2"))
    found = found_in([*files, odd])
    assert (found.black, found.white, found.is_float) == (*expected, dtype == "f4")


@pytest.mark.parametrize(("black", "white", "dtype"), [(29000, 31000, "u2"), (-80, -20, "f4")])
def test_a_narrow_band_of_values_keeps_its_contrast(black, white, dtype):
    file = tiff(spread(GREY, white, black, dtype))
    picture = decode(file, sample_range=found_in([file]))
    assert np.ptp(picture) > 150
    assert image_warning(picture) is None
    assert np.corrcoef(np.asarray(picture)[..., 0].flat, GREY.flat)[0, 1] > 0.999


def test_no_range_is_recorded_for_ordinary_16_bit_images():
    assert found_in([png(spread(GREY // 2, 65535))]) is None
    assert found_in([]) is None
