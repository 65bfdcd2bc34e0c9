"""The reader for a text file that names the classes, one to a line."""

import re
from collections.abc import Callable
from pathlib import Path

from trustlora.datasets.entries import fold
from trustlora.datasets.folders import file_named, is_image_name
from trustlora.datasets.text import read_text
from trustlora.errors import InvalidInput

CLASSES_FILE = "classes.txt"
"""The file in a data set's folder that states its classes."""


def is_class_list(file: Path) -> bool:
    """Whether a file is for `read_class_names`, and not a list of images with their labels."""
    if not (file.suffix.lower() == ".txt" and file.is_file()):
        return False
    start = read_text(file, lambda _: None)[:10_000]
    return not any(map(is_image_name, re.split(r'[\s,;|"]', start)))


def stated_classes(folder: Path) -> set[str]:
    """The classes that a folder's `classes.txt` names, if it has one."""
    if not (file := file_named(folder, CLASSES_FILE)):
        return set()
    try:
        return {line.strip() for line in read_text(file, lambda _: None).splitlines()} - {""}
    except InvalidInput:
        return set()  # Most layouts are clear without it.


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
