"""A label file as rows of text, and the headings by which its columns are known."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trustlora.datasets.entries import fold

# Without spaces and punctuation. Where a file has several, the first here wins.
PATH_HEADINGS = (
    *("path", "filepath", "imagepath", "filename", "file", "image", "img", "filepaths", "images"),
    *("imagefilename", "imagefile", "imagename", "imgpath", "imgname", "imageurl", "url"),
    *("imageid", "imgid", "idcode", "id"),
)
LABEL_HEADINGS = (
    *("label", "class", "classname", "category", "target", "labels", "labelname", "choice"),
    *("classid", "labelid", "categoryid"),
)


@dataclass(frozen=True, slots=True)
class Row:
    """One row's cells, and its number in the file."""

    number: int
    cells: Sequence[str]

    def __getitem__(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    """The rows of a label file. A cell with several values holds them as JSON."""

    file: Path
    headings: Sequence[str]
    """Each is empty if the file has no header."""
    rows: Sequence[Row]
    unit: str = "line"
    """What the rows' numbers count."""

    def place(self, row: Row) -> str:
        return f"{self.file}, {self.unit} {row.number}"


def heading_key(heading: str) -> str:
    return re.sub(r"[\W_]", "", fold(heading))


def columns_named(headings: Iterable[str], wanted: Sequence[str]) -> list[int]:
    """The columns that have one of the `wanted` headings, in the order of those."""
    keys = [heading_key(heading) for heading in headings]
    found = [column for column, key in enumerate(keys) if key in wanted]
    return sorted(found, key=lambda column: wanted.index(keys[column]))
