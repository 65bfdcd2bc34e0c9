"""Files that are sound but unusual, and those that only look so."""

import contextlib
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.deep_images import chunk, netpbm, packed_tiff, png, retagged, spread, tiff
from tests.support.fuzzing import altered_bytes
from tests.support.pictures import encode, noise
from trustlora.errors import InvalidImage, TooLarge
from trustlora.images.decode import EncodedImage, decode, file_type

PICTURE = noise(40, 24)
DEEP = spread(PICTURE, 65535)
JPEGS = {
    "baseline": encode(PICTURE, "JPEG"),
    "grey": encode(PICTURE.convert("L"), "JPEG", optimize=True),
    "restarts": encode(PICTURE, "JPEG", restart_marker_blocks=1),
    "progressive": encode(PICTURE, "JPEG", progressive=True),
    "progressive restarts": encode(PICTURE, "JPEG", progressive=True, restart_marker_rows=1),
    "with a thumbnail": encode(PICTURE, "JPEG", comment=encode(noise(8, 8), "JPEG")),
}
SAMSUNG = b"\0\0\1\n\x0e\0\0\0Image_UTC_Data1600000000000" + bytes(range(256)) + b"\xc4SEFT"


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize(
    "ending", [b"", b"\xff", bytes(300), SAMSUNG, b"\xff\xd8\xff\xe0"], ids=len
)
def test_a_jpeg_that_lacks_only_its_end_marker_is_read(kind, ending):
    for edge in (None, 8):
        whole = decode(JPEGS[kind], enough_edge=edge)
        assert decode(JPEGS[kind][:-2] + ending, enough_edge=edge).tobytes() == whole.tobytes()


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_cut_at_any_byte_is_refused_unless_no_pixel_is_lost(kind):
    file = JPEGS[kind]
    whole, read = decode(file).tobytes(), []
    for length in range(len(file) - 120, len(file)):
        with contextlib.suppress(InvalidImage):
            assert decode(file[:length]).tobytes() == whole
            read.append(length)
    assert len(file) - 2 in read
    with pytest.raises(InvalidImage, match="damaged"):
        decode(file[:-40] + SAMSUNG[:40] + b"\xff\xc4\0\0")


LARGE = zlib.compress(bytes(3 << 20))
TURNED = zlib.compress(b'<rdf:Description tiff:Orientation="3">' + b" " * (6 << 20))


@pytest.mark.parametrize("file", [encode(PICTURE), png(DEEP)], ids=["8 bits", "16 bits"])
@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    ("kind", "body", "turn"),
    [
        (b"iCCP", b"profile\0\0" + LARGE, 0),
        (b"zTXt", b"Raw profile type iptc\0\0" + LARGE, 0),
        (b"zTXt", b"XML:com.adobe.xmp\0\0" + TURNED, 180),
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0" + TURNED, 180),
        (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0<tiff:Orientation>3<" + b" " * (2 << 20), 180),
        (b"zTXt", b"XML:com.adobe.xmp\0\0not packed", 0),
    ],
    ids=range(6),
)
def test_a_png_with_large_metadata_is_read_and_turned_as_it_says(file, place, kind, body, turn):
    file = file[:place] + chunk(kind, body) + file[place:]
    assert decode(file).tobytes() == PICTURE.rotate(turn).tobytes()
    assert file_type(file).suffix == ".png"


@contextlib.contextmanager
def within(mebibytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes * 2**20
    finally:
        tracemalloc.stop()


def test_a_pngs_metadata_is_not_unpacked_without_end(monkeypatch):
    calls, unpacker = [], zlib.decompressobj
    monkeypatch.setattr(zlib, "decompressobj", lambda: calls.append(1) or unpacker())
    bomb = zlib.compress(bytes(40 << 20), 1)
    chunks = [chunk(b"iCCP", b"a\0\0" + bomb), chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + bomb)]
    file = png(DEEP, *chunks * 10)
    with within(16):
        assert decode(file).size == PICTURE.size
    assert len(calls) == 1


STRIP = tiff(DEEP.astype("f4"), compression="zlib")
TILES = tiff(DEEP, tile=(16, 16), compression="zlib")
STRIPS = tiff(DEEP, rowsperstrip=1, compression="zlib")


def square(side):
    return {"ImageWidth": side, "ImageLength": side, "RowsPerStrip": side}


def repeated_tags():
    """4,000 tags that all point at the same megabyte."""
    entries = struct.pack("<HHII", 270, 2, 1 << 20, 8) * 4000
    start = b"II*\0" + struct.pack("<I", 8 + (1 << 20)) + b"a" * (1 << 20)
    return start + struct.pack("<H", 4000) + entries + bytes(4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: retagged(STRIP, **square(60_000)), TooLarge, "120,000,000 pixels"),
        (lambda: retagged(STRIP, **square(10_000)), TooLarge, "MiB to unpack"),
        (lambda: retagged(STRIP, **square(2000), SamplesPerPixel=60_000), TooLarge, "to unpack"),
        (lambda: retagged(TILES, TileWidth=1 << 20, TileLength=1 << 20), TooLarge, "to unpack"),
        (lambda: retagged(STRIPS, ImageLength=1 << 20), TooLarge, "strips or tiles"),
        (repeated_tags, TooLarge, "tags are too large"),
        (lambda: retagged(STRIPS, ImageLength=25), InvalidImage, "missing"),
        (lambda: retagged(TILES, TileByteCounts=(0,) * 6), InvalidImage, "missing"),
        (lambda: tiff(DEEP.astype("c8")), InvalidImage, "as integers or floats"),
        (lambda: packed_tiff(DEEP.astype(int), 24), InvalidImage, "24-bit integers"),
        (lambda: tiff(DEEP, compression="png"), InvalidImage, "PNG compression at 16 bits"),
        (lambda: tiff(DEEP, photometric="cielab"), InvalidImage, "CIELAB"),
        (lambda: tiff(DEEP, photometric="minisblack", planarconfig=1), InvalidImage, "3 channels"),
        (
            lambda: (
                png(DEEP)[:8]
                + chunk(b"IHDR", struct.pack(">IIB4x", 50_000, 50_000, 16))
                + png(DEEP)[33:]
            ),
            TooLarge,
            "pixels",
        ),
        (
            lambda: JPEGS["baseline"].replace(b"\xc0\0\x11\x08", b"\xc1\0\x11\x0c"),
            InvalidImage,
            "8 bits",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_too_large_or_unreadable_is_refused_from_its_header(
    monkeypatch, make, error, words
):
    file = make()
    monkeypatch.setattr(tifffile.TiffPage, "asarray", lambda *_, **__: pytest.fail("decoded"))
    with within(32), pytest.raises(error, match=words):
        EncodedImage(file, 120_000_000, None).cost()


def test_a_png_cannot_show_one_size_and_have_another():
    huge = chunk(b"IHDR", struct.pack(">IIB4x", 50_000, 50_000, 16))
    with within(4), pytest.raises(InvalidImage):
        decode(png(DEEP)[:8] + huge + png(DEEP)[8:])


@pytest.mark.parametrize("compression", ["zlib", "lzw", "packbits", "zstd", "lzma"])
def test_a_strip_unpacks_to_its_own_size_at_most(compression):
    bomb = retagged(
        tiff(np.zeros((1000, 2000), "u2"), compression=compression, rowsperstrip=1000), **square(4)
    )
    with within(1), contextlib.suppress(InvalidImage):
        assert decode(bomb).size == (4, 4)


@pytest.mark.parametrize("file", [tiff(DEEP), STRIP, TILES, png(DEEP), netpbm(DEEP)], ids=len)
def test_a_deep_file_that_lacks_pixels_is_refused(file):
    with pytest.raises(InvalidImage, match="damaged"):
        decode(file[:-60])


@pytest.mark.parametrize(
    "write",
    [
        png,
        lambda values: tiff(values.astype("f8")),
        lambda values: tiff(values.astype("f4"), compression="zstd", predictor=3, rowsperstrip=999),
        lambda values: tiff(values, byteorder=">", compression="lzw", tile=(2048, 512)),
    ],
    ids=["png", "plain", "one strip", "overhanging tiles"],
)
def test_the_cost_of_a_deep_image_covers_its_arrays(monkeypatch, write):
    monkeypatch.setattr("trustlora.images.rgb._TILE_PIXELS", 1 << 14)
    monkeypatch.setattr("trustlora.images.sample_range._MOST_MEASURED_EDGE", 64)
    image = EncodedImage(write(np.full((600, 600, 3), 999, np.uint16)), 10**8, None)
    pillows_own = 4 * 600 * 600  # Which tracemalloc does not see.
    with within((8 * image.cost() - pillows_own) / 2**20):
        image.decode()


SEEDS = [
    *(STRIP, TILES, tiff(DEEP[..., 0], compression="lzw", predictor=True, byteorder=">")),
    tiff(DEEP[..., 0].astype("i4"), bigtiff=True, extratags=[(341, "i", 1, 70_000)]),
    packed_tiff(DEEP >> 4, 12),
    png(DEEP, chunk(b"sBIT", b"\x0c" * 3), chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0x")),
    netpbm(DEEP),
    *(JPEGS[kind][:-2] for kind in ("restarts", "progressive")),
]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=250)
@given(
    st.sampled_from(SEEDS).flatmap(
        lambda file: st.tuples(st.just(file), altered_bytes(file[:300]))
    ),
    st.booleans(),
)
def test_altered_files_give_an_image_or_our_own_error(files, keeps_offsets):
    file, start = files
    start = start.ljust(300)[:300] if keeps_offsets else start
    with contextlib.suppress(InvalidImage, TooLarge):
        image = EncodedImage(start + file[300:], 10**6, None)
        assert image.cost() > 0
        assert isinstance(image.decode(), Image.Image)
