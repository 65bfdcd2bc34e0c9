"""Cell values as spreadsheets, pandas and labelling tools write them."""

import re
from collections.abc import Collection
from contextlib import suppress

from pydantic_core import from_json

from trustlora.datasets.entries import fold, name_key, whole_number

# What pandas reads as missing, in these letter cases only: `Na` may be sodium.
_MISSING = frozenset({"", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "-NaN", "-nan", "NULL", "null"})
_SPREADSHEET_ERROR = re.compile(r"#(N/?A|N/A N/A|NV|[A-Z]+(/0)?[!?])")
# `None` is a usual class of defect, and `-` goes with `+`.
_MISSING_AMONG_NUMBERS = frozenset({"none", "na", "n/a", "-", "?", "inf", "-inf", "infinity"})
_UNLABELLED = frozenset({"no_label", "unlabeled", "unlabelled"})
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?(e[+-]\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[0-9]{1,3}([ ,.'][0-9]{3})+")
_BITS = {"0": False, "1": True, "false": False, "true": True}


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def is_missing(text: str) -> bool:
    return text in _MISSING or bool(_SPREADSHEET_ERROR.fullmatch(text))


def is_unlabelled(name: str) -> bool:
    """Whether a class is the one in which a labelling tool puts the images that have none."""
    return fold(name) in _UNLABELLED


def as_bit(text: str) -> bool | None:
    """A one-hot cell's value, or None if it is neither 0 nor 1."""
    return _BITS.get(text if text in _BITS else whole_number(text) or fold(text))


def labels_in(cell: str) -> list[str]:
    """A cell's labels: itself, or those in `["cat"]`, `['cat']` or `{"choices": ["cat"]}`.

    Any other JSON object, such as a box, holds none.
    """
    for text in (cell, cell.replace("'", '"')) if cell.startswith(("[", "{")) else ():
        with suppress(ValueError):
            value = from_json(text)
            values = value.get("choices", []) if isinstance(value, dict) else value
            if not isinstance(values, list) or any(isinstance(own, dict | list) for own in values):
                return []
            return [str(own).strip() for own in values if own is not None]
    return [cell]


def clean_groups(names: Collection[str]) -> dict[str, str | None]:
    """The group that each distinct name stands for: none for `NA`, and `1045` for `1,045`."""

    def clean(name: str) -> str | None:
        if _THOUSANDS.fullmatch(fold(name)) and (digits := re.sub(r"\D", "", name)) in names:
            return digits
        return None if is_missing(name) else name_key(name)

    return {name: clean(name) for name in names}


def clean_labels(labels: Collection[str], classes: Collection[str]) -> dict[str, str | None]:
    """What each distinct label stands for: None if it is missing, and `1` for `1.0`.

    A label that is one of the `classes` stands for itself.
    """
    present = {own for own in labels if not (is_missing(own) or is_unlabelled(own))}
    certain = {own for own in present if fold(own) not in _MISSING_AMONG_NUMBERS}
    if certain and all(map(is_number, certain)):
        present = certain
    if present == {"-1"}:  # Hugging Face's mark for a split whose labels are withheld.
        present = set()
    # Beside 1.5, a class 1.0 keeps its spelling.
    has_fractions = any(is_number(own) and whole_number(own) is None for own in present)

    def clean(label: str) -> str | None:
        if label in classes:
            return label
        whole = whole_number(label)
        if whole is not None and (whole in present or not has_fractions):
            return whole if label in present else None
        return label if label in present else None

    return {label: clean(label) for label in labels}
