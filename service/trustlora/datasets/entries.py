"""Dataset entries: what a folder or a label file says about each labelled image."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal

from trustlora.errors import InvalidInput

Split = Literal["train", "val", "test"]

_WHOLE = re.compile(r"-?[0-9]+")
_WHOLE_AS_FLOAT = re.compile(r"-?[0-9]{1,18}(\.0+|,00?|(\.[0-9]{1,18})?e[+-][0-9]{1,2})")


class NoLabels(InvalidInput):
    """A file or a folder that has images, and no labels for them that can be told."""


class NotALabelFile(InvalidInput):
    """A file that names no images, as most of the files around a data set do not."""


@dataclass(frozen=True, slots=True)
class Entry:
    """One listed image: its path and label, and its group and split if the listing gives them."""

    path: Path
    label: str
    group: str | None = None
    """A name shared by images that belong together, such as those of one patient or one part."""
    split: Split | None = None


def folders_between(top: Path, entry: Entry) -> list[str]:
    """The names of the folders from `top` down to an image, less that of its class."""
    parts, depth = entry.path.parts, len(top.parts)
    if parts[:depth] != top.parts or entry.path.anchor != top.anchor:
        return []
    return [name for name in parts[depth:-1] if name != entry.label]


def fold(text: str) -> str:
    """The form in which two spellings of one name are equal."""
    return re.sub(r"\s+", " ", unicodedata.normalize("NFKC", text)).strip().casefold()


def whole_number(text: str) -> str | None:
    """The digits of a whole number that is written as `1`, `1.0` or `1E+00`, or else None.

    Digits alone stay as they are, since a code may begin with zeros.
    """
    if _WHOLE.fullmatch(text := fold(text)):
        return text
    if not _WHOLE_AS_FLOAT.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    return str(int(number)) if number == int(number) else None


def name_key(text: str) -> str:
    """The form in which two spellings of one name or one number are equal."""
    return whole_number(text) or fold(text)


def usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """Each name's commonest spelling among `names`."""
    counts = Counter(names)
    usual: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name.swapcase())):
        usual.setdefault(fold(name), unicodedata.normalize("NFC", name))
    return {name: usual[fold(name)] for name in counts}
