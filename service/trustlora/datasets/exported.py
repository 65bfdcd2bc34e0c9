"""The layout of an export: class folders under `train` and `test`, and their classes' names.

A class may have any name and a folder may not, so a file says which name each folder stands for.
"""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from trustlora.datasets.entries import Entry
from trustlora.datasets.folders import find_images, subfolders
from trustlora.datasets.split_names import plain_split
from trustlora.datasets.text import read_text
from trustlora.errors import InvalidInput

CLASS_NAMES_FILE = "class-names.json"

_PLAIN = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_ -]{0,62}[A-Za-z0-9])?")
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)


def folder_names(labels: Collection[str]) -> dict[str, str]:
    """A folder's name for each class, which every file system takes and tells from the others."""
    names: dict[str, str] = {}
    for number, label in enumerate(sorted(labels)):
        is_taken = label.lower() in map(str.lower, names.values())
        is_plain = _PLAIN.fullmatch(label) and not (is_taken or _WINDOWS_DEVICE.fullmatch(label))
        names[label] = (
            label if is_plain else f"_{number}_{re.sub('[^A-Za-z0-9]+', '_', label)[:40]}"
        )
    return names


def list_export(folder: Path, say: Callable[[str], None]) -> list[Entry]:
    """An export's entries. The folders are the truth, so pictures may be moved or added."""
    try:
        names = TypeAdapter(dict[str, str]).validate_json(read_text(folder / CLASS_NAMES_FILE, say))
    except ValidationError:
        raise InvalidInput(
            f"{folder / CLASS_NAMES_FILE} must be a JSON object, with a class's name by folder."
        ) from None
    return [
        Entry(path, names.get(own.name, own.name), split=plain_split(split.name))
        for split in subfolders(folder)
        if plain_split(split.name)
        for own in subfolders(split)
        for path in find_images(own)
    ]
