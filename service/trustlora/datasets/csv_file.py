"""The reader for a CSV file of paths and labels, as people and spreadsheets save one."""

import csv
import io
import logging
import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from bs4 import UnicodeDammit

from trustlora.datasets.entries import SPLIT_NAMES, Entry, Split, fold
from trustlora.datasets.folders import is_image_name, is_stray
from trustlora.errors import InvalidInput

# Without spaces and punctuation. Where a file has several, the first here wins.
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "img"),
    "label": ("label", "class", "classname", "category", "target"),
    "group": ("group", "groupid"),
    "split": ("split",),
}
_SEPARATORS = ",;\t|"
_ENCODINGS = ["utf-8", "cp1252"]
_MOST_TITLE_ROWS = 50

_Columns = dict[str, int]

# It warns of replaced characters even in an empty file, and `read_text` refuses any real ones.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


def read_csv(file: Path, say: Callable[[str], None]) -> list[Entry]:
    """The entries that a CSV file lists. Its paths are relative to the file's own folder."""
    try:
        return list(_entries(file, read_text(file, say), say))
    except csv.Error as error:
        raise InvalidInput(f"{file} is not a CSV file: {error}. Is a quote left open?") from None


def read_text(file: Path, say: Callable[[str], None]) -> str:
    """The text of a file in UTF-8, in Windows-1252, or in UTF-16 or UTF-32 with a byte-order mark.

    Windows-1252 is only a guess, so `say` is told of it. Raises `InvalidInput` for other files.
    """
    decoded = UnicodeDammit(file.read_bytes(), user_encodings=_ENCODINGS)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding
    is_supported = encoding in (*_ENCODINGS, decoded.detector.sniffed_encoding)
    if "\0" in text or not is_supported or (text and decoded.contains_replacement_characters):
        raise InvalidInput(f"{file} is not a text file. Save it as plain text or CSV, in UTF-8.")
    if encoding == "cp1252":
        say(f"Reading {file} as {encoding}. If its labels look wrong, save it as UTF-8.")
    return text


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the number of its first line."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield line, cells
        line = reader.line_num + 1


def _columns(cells: list[str]) -> _Columns | None:
    names = [re.sub(r"[\W_]", "", fold(cell)) for cell in cells]
    found = {
        column: next(names.index(name) for name in headings if name in names)
        for column, headings in _HEADINGS.items()
        if set(headings) & set(names)
    }
    return found if {"path", "label"} <= found.keys() else None


def _layout(file: Path, text: str) -> tuple[str, _Columns, int, int]:
    """The separator, the columns, how many cells a row has, and the first line of data."""
    starts = {s: list(islice(_rows(text, s), _MOST_TITLE_ROWS)) for s in _SEPARATORS}
    for separator, rows in starts.items():
        for line, cells in rows:
            if columns := _columns(cells):
                return separator, columns, len(cells), line + 1
    for separator, rows in starts.items():
        if rows and all(len(cells) == 2 and is_image_name(cells[0]) for _, cells in rows):
            return separator, {"path": 0, "label": 1}, 2, 1
    raise InvalidInput(f"{file} has no header row with the columns path and label. Add one.")


def _entries(file: Path, text: str, say: Callable[[str], None]) -> Iterator[Entry]:
    separator, columns, width, first_line = _layout(file, text)
    locate = _locator(file.parent)
    for line, cells in _rows(text, separator):
        if line < first_line or _columns(cells) == columns:
            continue
        place = f"{file}, line {line}"
        if any(cells[width:]):
            raise InvalidInput(
                f"{place} has {len(cells)} cells, but the header has {width}. "
                f"Put quotes around a value that holds {separator!r}."
            )
        row = {name: cells[i] if i < len(cells) else "" for name, i in columns.items()}
        if any("\n" in value for value in row.values()):
            raise InvalidInput(f"{place} runs on over several lines. Is a quote left open?")
        if not (row["path"] and row["label"]):
            say(f"Skipped {place}: it has no {'label' if row['path'] else 'path'}.")
        elif not is_stray(Path(row["path"]).name):
            group = fold(row.get("group", "")) or None
            yield Entry(locate(row["path"]), row["label"], group, _split(place, row.get("split")))


def _split(place: str, name: str | None) -> Split | None:
    if name is not None and fold(name) not in SPLIT_NAMES:
        raise InvalidInput(f"{place} has the split {name!r}. Use train, val or test.")
    return None if name is None else SPLIT_NAMES[fold(name)]


def _locator(root: Path) -> Callable[[str], Path]:
    """Finds a path written on Windows or macOS, where slashes, case and accents may differ."""

    @cache
    def names_in(folder: Path) -> dict[str, str]:
        return {fold(name): name for name in os.listdir(folder)} if os.path.isdir(folder) else {}

    def locate(written: str) -> Path:
        if os.path.exists(root / written):
            return root / written
        path = root
        for part in Path(written.replace("\\", "/")).parts:
            path /= part if os.path.exists(path / part) else names_in(path).get(fold(part), part)
        return path

    return locate
