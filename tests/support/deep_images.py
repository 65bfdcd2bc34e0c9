"""Image files of more than 8 bits, which Pillow cannot write."""

import io
import struct
import zlib

import numpy as np
import tifffile


def tiff(values, **options):
    options.setdefault("photometric", "rgb" if values.ndim == 3 else "minisblack")
    tifffile.imwrite(file := io.BytesIO(), values, **{"metadata": None} | options)
    return file.getvalue()


def retagged(data, **changes):
    """A TIFF whose tags say something else."""
    with tifffile.TiffFile(file := io.BytesIO(data), mode="r+") as opened:
        for name, value in changes.items():
            opened.pages.first.tags[name].overwrite(value, dtype=4)
    return file.getvalue()


def packed_tiff(values, bits, **options):
    """With samples of any width, high bit first, and each row filled up to a byte."""
    digits = (values[..., None] >> np.arange(bits)[::-1]) & 1
    rows = np.packbits(digits.reshape(len(values), -1).astype(np.uint8), axis=1).tobytes()
    frame = tiff(np.zeros(values.shape, np.uint32), **options)
    channels = np.atleast_3d(values).shape[2]
    place = {"StripOffsets": len(frame), "StripByteCounts": len(rows)}
    return retagged(frame + rows, BitsPerSample=(bits,) * channels, **place)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(values, *chunks):
    """Of 16 bits, with `chunks` before the pixels."""
    height, width, channels = np.atleast_3d(values).shape
    header = struct.pack(">IIBBBBB", width, height, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    parts = chunk(b"IHDR", header), *chunks, chunk(b"IDAT", rows), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def netpbm(values, maximum=65535):
    header = f"P{5 if values.ndim == 2 else 6} {values.shape[1]} {len(values)} {maximum}\n"
    return header.encode() + values.astype(">u2").tobytes()


def spread(levels, white, black=0, dtype=np.uint16):
    """8-bit levels on another range."""
    values = black + np.asarray(levels) / 255 * (float(white) - black)
    if np.dtype(dtype).kind != "f":
        values = np.minimum(values.round(), np.nextafter(float(white) + 1, 0))
    return values.astype(dtype)
