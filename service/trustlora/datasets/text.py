"""The reader for the text of a file that lists labels or classes."""

import logging
from collections.abc import Callable
from pathlib import Path

from bs4 import UnicodeDammit

from trustlora.errors import InvalidInput

MOST_BYTES = 256 << 20
MOST_ITEMS = 10_000_000
"""The most lines, JSON objects and arrays, or XML tags in one file."""

_ENCODINGS = ["utf-8", "cp1252"]

# It warns of replaced characters even in an empty file, and `read_text` refuses any real ones.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


def read_text(file: Path, say: Callable[[str], None]) -> str:
    """The text of a file in UTF-8, in Windows-1252, or in UTF-16 or UTF-32 with a byte-order mark.

    Windows-1252 is only a guess, so `say` is told of it. Raises `InvalidInput` for other files.
    """
    if (size := file.stat().st_size) > MOST_BYTES:
        raise InvalidInput(
            f"{file} is {size:,} bytes, over the limit of {MOST_BYTES:,} for a list of labels. "
            "Keep only the paths and labels, as CSV."
        )
    decoded = UnicodeDammit(file.read_bytes(), user_encodings=_ENCODINGS)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding
    is_supported = encoding in (*_ENCODINGS, decoded.detector.sniffed_encoding)
    if "\0" in text or not is_supported or (text and decoded.contains_replacement_characters):
        raise InvalidInput(f"{file} is not a text file. Save it as plain text or CSV, in UTF-8.")
    # Each takes far more memory once it is parsed than it does in the file.
    if max(map(text.count, "\r\n{[<")) > MOST_ITEMS:
        raise InvalidInput(f"{file} has over {MOST_ITEMS:,} lines or items. List fewer images.")
    if encoding == "cp1252":
        say(f"Reading {file} as {encoding}. If its labels look wrong, save it as UTF-8.")
    return text
