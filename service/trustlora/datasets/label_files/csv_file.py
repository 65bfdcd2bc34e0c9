"""The parser for CSV files as people and spreadsheets save them, and for `path label` lists."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from trustlora.datasets.entries import NotALabelFile
from trustlora.datasets.folders import is_image_name
from trustlora.datasets.label_files.table import (
    LABEL_HEADINGS,
    PATH_HEADINGS,
    Row,
    Table,
    columns_named,
)
from trustlora.datasets.label_files.values import is_number
from trustlora.errors import InvalidInput

_SEPARATORS = ",;\t| "
_MOST_TITLE_ROWS = 50
_MOST_START_LINES = 1000
_MOST_COLUMNS = 10_000
_MOST_LINE_LENGTH = 1 << 20
_SUFFIX_AND_SPACE = re.compile(r'\.\w{3,4}"?(?=\s|$)')


def parse_csv(file: Path, text: str) -> Table:
    try:
        separator, header, width = _layout(file, text)
        headings = header.cells if header else [""] * width
        rows = [
            row
            for row in _rows(text, separator)
            # Files that were joined repeat their header.
            if not header or (row.number > header.number and row.cells != headings)
        ]
    except csv.Error as error:
        raise InvalidInput(f"{file} is not a CSV file: {error}. Is a quote left open?") from None
    table = Table(file, headings, rows)
    for row in rows:
        if any(row.cells[width:]):
            raise InvalidInput(
                f"{table.place(row)} has {len(row.cells)} cells, but the others have {width}. "
                + ("Save it as CSV." if separator == " " else _quote(separator))
            )
    return table


def _quote(separator: str) -> str:
    return f"Put quotes around a value that holds {separator!r}."


def _layout(file: Path, text: str) -> tuple[str, Row | None, int]:
    """The separator, the header if there is one, and how many cells a row has."""
    start = "".join(islice(_lines(text), _MOST_START_LINES))
    starts = {s: list(islice(_rows(start, s), _MOST_TITLE_ROWS)) for s in _SEPARATORS}
    for separator, rows in starts.items():
        for row in rows:
            if _has_path_heading(row) and columns_named(row.cells, LABEL_HEADINGS):
                return separator, row, len(row.cells)
    # With other headings or none, the images' names show where the data begins.
    for separator, rows in starts.items():
        data = [row for row in rows if any(map(is_image_name, row.cells))]
        # A list that was typed may have a tab in some lines, and spaces in others.
        unsplit = (_spaced_cells(row[0]) for row in rows if len(row.cells) == 1)
        if separator == "\t" and any(len(own) > 1 and is_image_name(own[0]) for own in unsplit):
            continue
        if data and (width := _usual_width(data)) > 1:
            above = [row for row in rows[: rows.index(data[0])] if len(row.cells) == width]
            # A spreadsheet pads a title to the table's width.
            filled = [row for row in above if sum(map(bool, row.cells)) > 1]
            headers = [*filter(_has_path_heading, above)] or filled
            return separator, headers[-1] if headers else None, width
    # What is left has ids with no suffix.
    for separator, rows in starts.items():
        if header := next(filter(_has_path_heading, rows), None):
            return separator, header, len(header.cells)
    for separator, rows in starts.items():
        if rows and _usual_width(rows) == 2:
            return separator, None, 2
    raise NotALabelFile(f"{file} has no header row with the columns path and label. Add one.")


def _has_path_heading(row: Row) -> bool:
    return len(row.cells) > 1 and bool(columns_named(row.cells, PATH_HEADINGS))


def _usual_width(rows: Sequence[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that are not empty, each with the number of its first line."""
    if separator == " ":
        spaced = (Row(n, _spaced_cells(line.strip())) for n, line in enumerate(_lines(text), 1))
        yield from (row for row in spaced if row.cells and not row[0].startswith("#"))
        return
    reader = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True)
    line = 1
    for row in reader:
        if len(row) > _MOST_COLUMNS:
            raise csv.Error(f"line {line} has over {_MOST_COLUMNS:,} cells")
        if any(cells := [cell.strip() for cell in row]):
            yield Row(line, cells)
        line = reader.line_num + 1


def _lines(text: str) -> Iterator[str]:
    for line in io.StringIO(text, newline=None):
        if len(line) > _MOST_LINE_LENGTH:
            raise csv.Error(f"a line has over {_MOST_LINE_LENGTH:,} characters")
        yield line


def _spaced_cells(line: str) -> list[str]:
    """A line's path and label. Both may hold spaces, so the image's suffix divides them."""
    ends = (
        m.end() for m in _SUFFIX_AND_SPACE.finditer(line) if is_image_name("a" + m[0].strip('"'))
    )
    if (end := next(ends, None)) is None:
        return line.rsplit(maxsplit=1)
    path, words = line[:end].replace('"', ""), line[end:].split()
    if len(words) > 1 and all(map(is_number, words)):
        return [path, json.dumps(words)]
    if len(words) == 5 and all(map(is_number, words[1:])):  # A label and its box.
        return [path, words[0]]
    return [path, " ".join(words).strip('"')] if words else [path]
