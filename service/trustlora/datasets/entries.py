"""Dataset entries: what a folder or a CSV file says about each labelled image."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Split = Literal["train", "val", "test"]

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True, slots=True)
class Entry:
    """One listed image: its path and label, and its group and split if the listing gives them."""

    path: Path
    label: str
    group: str | None = None
    """A name shared by images that belong together, such as those of one patient or one part."""
    split: Split | None = None


def fold(text: str) -> str:
    """The form in which two spellings of one name are equal."""
    return re.sub(r"\s+", " ", unicodedata.normalize("NFKC", text)).strip().casefold()


def usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """Each name's commonest spelling among `names`."""
    counts = Counter(names)
    usual: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name.swapcase())):
        usual.setdefault(fold(name), unicodedata.normalize("NFC", name))
    return {name: usual[fold(name)] for name in counts}
