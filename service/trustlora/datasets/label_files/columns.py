"""Which of a table's columns hold the paths, labels, groups and splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trustlora.datasets.entries import NoLabels, NotALabelFile
from trustlora.datasets.label_files.locator import Locator, names_an_image
from trustlora.datasets.label_files.table import (
    LABEL_HEADINGS,
    PATH_HEADINGS,
    Row,
    Table,
    columns_named,
    heading_key,
)
from trustlora.datasets.label_files.values import as_bit, is_missing, is_number, labels_in
from trustlora.datasets.split_names import plain_split
from trustlora.errors import InvalidInput, some

ONE_HOT_FILE = "_classes.csv"
"""Roboflow's, in which every column after the first is a class, whatever it is called."""

_NEVER_LABELS = (
    *("annotationid", "annotator", "agreement", "createdat", "updatedat", "leadtime"),
    *("text", "caption", "prompt", "description", "width", "height", "size", "index", "unnamed0"),
    *PATH_HEADINGS,
)
_SAMPLE_SIZE = 200


@dataclass(frozen=True)
class Columns:
    """The numbers of a table's columns, by their roles."""

    label: int | None = None
    one_hot: Sequence[int] = ()
    """A column for each class, where there is no `label`."""
    group: int | None = None
    split: int | None = None
    is_guess: bool = False
    """Whether `label` was only the one column left, and no heading said what it is."""


def find_path_column(table: Table, locator: Locator) -> tuple[int, dict[str, Path]]:
    """The column that names the images, and the file of each of its values that has one."""
    sample, headed = _sample(table.rows), columns_named(table.headings, PATH_HEADINGS)
    with_suffix = [
        column
        for column in range(len(table.headings))
        if _most([names_an_image(row[column]) for row in sample])
    ]
    # An `id` may match some file's name by chance, so it counts only where no column has paths.
    candidates = [own for own in headed if own in with_suffix] or with_suffix or headed
    # With no header, ids may come first. Prose, such as a licence, is not worth a search.
    may_have_ids = not _most([" " in row[0] for row in sample])
    for column in candidates[:3] or [0] * may_have_ids:
        written = {row[column] for row in table.rows} - {""}
        if found := locator.find(table.file, written):
            return column, found
    if not candidates:
        raise NotALabelFile(
            f"{table.file} has no header row with the columns path and label. Add one."
        )
    first = next((row[candidates[0]] for row in table.rows if row[candidates[0]]), "")
    raise (NoLabels if with_suffix else NotALabelFile)(
        f"None of the images in {table.file} exists, starting with {first[:200]!r}. Paths are "
        "relative to the file's folder, so put the images in that, or below it."
    )


def find_columns(table: Table, path: int, rows: Sequence[Row]) -> Columns:
    """The other columns' roles, judged on `rows`, which are those that name images."""
    headings, sample = table.headings, _sample(rows)
    others = [column for column in range(len(headings)) if column != path]
    if table.file.name.lower() == ONE_HOT_FILE and not _has_text(sample, others):
        return Columns(one_hot=[column for column in others if headings[column]])
    group = next(iter(columns_named(headings, ("group", "groupid"))), None)
    split = next(iter(columns_named(headings, ("split",))), None)
    labels = [column for column in columns_named(headings, LABEL_HEADINGS) if column != path]
    if split is None:
        usual = columns_named(headings, ("subset", "set", "dataset", "partition", "phase", "usage"))
        unnamed = [column for column in others[1:] if not headings[column]]
        named = (c for c in (*usual, *unnamed) if all(plain_split(row[c]) for row in sample))
        split = next(named, None)
    if labels:
        _check_no_rival(table, labels, rows)
        return Columns(labels[0], group=group, split=split)

    has_header = any(headings)
    left = [
        column
        for column in others
        if column not in (group, split)
        and heading_key(headings[column]) not in _NEVER_LABELS
        and (headings[column] or column > 0 or not has_header)  # pandas' index has no heading.
        and any(row[column] for row in rows)
    ]
    bits = [c for c in left if headings[c] and _most(_are_bits(sample, c))]
    if len(bits) > 1:
        return Columns(one_hot=bits, group=group, split=split)
    if not has_header and len(left) == 5 and _is_label_and_box(sample, left):
        left = left[:1]
    # Captions and measurements seldom repeat.
    if len(left) == 1 and (not has_header or 2 * len({r[left[0]] for r in rows}) <= len(rows)):
        return Columns(left[0], group=group, split=split, is_guess=True)
    if not has_header:
        raise NoLabels(f"{table.file} has no header row with the columns path and label. Add one.")
    raise NoLabels(
        f"{table.file} has the columns {some([own for own in headings if own], 20)}, and none is "
        "known to hold the classes. Rename that one to `label`."
    )


def _check_no_rival(table: Table, labels: Sequence[int], rows: Sequence[Row]) -> None:
    """Refuses two columns of one name, or Label Studio's `choice` beside an imported label."""
    first, headings = labels[0], table.headings
    rivals = [heading_key(headings[first])]
    if columns_named(headings, ("annotationid",)):
        rivals.append("choice")
    for other in (own for own in labels[1:] if heading_key(headings[own]) in rivals):
        for row in rows:
            if labels_in(row[first]) != labels_in(row[other]):
                raise InvalidInput(
                    f"{table.place(row)} has different classes in the columns {headings[first]} "
                    f"and {headings[other]}. Remove the column that is not to be used."
                )


def _are_bits(rows: Sequence[Row], column: int) -> list[bool]:
    return [as_bit(row[column]) is not None for row in rows if not is_missing(row[column])]


def _has_text(rows: Sequence[Row], columns: Sequence[int]) -> bool:
    return any(bits and not _most(bits) for bits in (_are_bits(rows, own) for own in columns))


def _is_label_and_box(rows: Sequence[Row], columns: Sequence[int]) -> bool:
    """Whether the columns are as in Tiny ImageNet's `val_annotations.txt`."""
    numeric = [_most([is_number(row[column]) for row in rows]) for column in columns]
    return numeric == [False, True, True, True, True]


def _sample(rows: Sequence[Row]) -> Sequence[Row]:
    return rows[:: len(rows) // _SAMPLE_SIZE + 1]


def _most(truths: Sequence[bool]) -> bool:
    return 2 * sum(truths) > len(truths)
