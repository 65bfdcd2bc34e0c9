"""The names of numbered classes, from the files that tools write beside their labels."""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from trustlora.datasets.class_names import CLASSES_FILE
from trustlora.datasets.entries import fold
from trustlora.datasets.folders import file_named
from trustlora.datasets.label_files.locator import LABEL_FOLDERS
from trustlora.datasets.split_names import split_in
from trustlora.datasets.text import read_text
from trustlora.errors import InvalidInput

NAME_FILES = (CLASSES_FILE, "synsets.txt")

_CARD = "README.md"
_MOST_CARD_LENGTH = 1 << 18
_MOST_CONFIGS = 50
_NUMBERED_LINE = re.compile(r"([0-9]{1,9})[\s,:;]+(.+)")
_NAMES = TypeAdapter[dict[int, str] | list[str]](dict[int, str] | list[str])

_Say = Callable[[str], None]


def class_names_for(
    label_file: Path, heading: str, numbers: Collection[int], say: _Say
) -> tuple[Path, dict[int, str]] | None:
    """The file that names a label file's numbered classes, and its names, if there is one."""
    for folder in _folders(label_file):
        for name in (*NAME_FILES, _CARD):
            if not (file := file_named(folder, name)):
                continue
            if name == _CARD:
                names = _from_card(file, heading)
            else:
                names = _from_lines(file, read_text(file, say), numbers)
            if not names:
                continue
            # Hugging Face gives -1 to an image that has no label.
            if unnamed := set(numbers) - names.keys() - {-1}:
                raise InvalidInput(
                    f"{label_file} has the label {min(unnamed)}, for which {file} has no name. "
                    "Add one, or move that file away to keep the numbers."
                )
            return file, names
    return None


def _folders(label_file: Path) -> Iterator[Path]:
    """The file's folder, and those above it for as long as they are within one data set."""
    folder = label_file.absolute().parent
    yield label_file.parent
    while split_in(folder.name) or fold(folder.name) in (*LABEL_FOLDERS, "data"):
        yield (folder := folder.parent)


def _from_lines(file: Path, text: str, numbers: Collection[int]) -> dict[int, str]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    numbered = {int(own[1]): own[2] for line in lines if (own := _NUMBERED_LINE.fullmatch(line))}
    # Names such as `10 mm` begin with a number too, but those do not count up.
    if sorted(numbered) in ([*range(len(lines))], [*range(1, len(lines) + 1)]):
        return numbered
    if not lines or file.name.lower() != CLASSES_FILE or 0 in numbers:
        return dict(enumerate(lines))
    if len(lines) in numbers:
        return dict(enumerate(lines, 1))
    raise InvalidInput(
        f"The labels do not show whether the first class in {file} is 0 or 1. "
        f"Put each one's number before it, as in `0 {lines[0][:80]}`."
    )


def _from_card(file: Path, heading: str) -> dict[int, str]:
    """The names of a `ClassLabel` column, from a Hugging Face dataset card's front matter."""
    with file.open(encoding="utf-8-sig", errors="replace") as card:
        header = card.read(_MOST_CARD_LENGTH + 1).partition("\n---")[0]
    if not (header.startswith("---") and "class_label" in header):
        return {}
    if len(header) > _MOST_CARD_LENGTH:
        raise InvalidInput(f"{file} has too long a header. Name the classes in {CLASSES_FILE}.")
    try:
        # This loader leaves every value as text, so that a class `no` does not become False.
        info: Any = yaml.load(header, yaml.BaseLoader)["dataset_info"]
        found = [
            feature["dtype"]["class_label"]["names"]
            for config in (info[:_MOST_CONFIGS] if isinstance(info, list) else [info])
            for feature in config["features"]
            if feature["name"] == heading and "class_label" in feature["dtype"]
        ]
        options = [_NAMES.validate_python(own) for own in found[:_MOST_CONFIGS]]
    except (yaml.YAMLError, RecursionError, KeyError, TypeError, ValidationError):
        raise InvalidInput(
            f"The class_label names in {file} cannot be read. Name the classes in {CLASSES_FILE}."
        ) from None
    if any(names != options[0] for names in options):
        raise InvalidInput(
            f"{file} has other class names for each config. Name this one's in {CLASSES_FILE}."
        )
    names = options[0] if options else {}
    return names if isinstance(names, dict) else dict(enumerate(names))
