"""The reader for a text file that names the classes, one to a line."""

from collections.abc import Callable
from pathlib import Path

from trustlora.datasets.csv_file import read_text
from trustlora.datasets.entries import fold
from trustlora.errors import InvalidInput

SUFFIX = ".txt"


def read_class_names(file: Path, say: Callable[[str], None]) -> list[str]:
    """The class names in the file's order. Blank lines are passed over."""
    names: dict[str, str] = {}
    for number, line in enumerate(read_text(file, say).splitlines(), 1):
        if not (name := " ".join(line.split())):
            continue
        if fold(name) in names:
            raise InvalidInput(f"Line {number} of {file} repeats the class {names[fold(name)]!r}.")
        names[fold(name)] = name
    if len(names) < 2:
        raise InvalidInput(f"{file} needs two class names or more, one to a line.")
    return list(names.values())
