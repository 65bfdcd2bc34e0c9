"""From a label file of any format to entries, with a note of every row that is skipped."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trustlora.datasets.entries import Entry, NoLabels, Split, fold, whole_number
from trustlora.datasets.folders import is_stray
from trustlora.datasets.label_files.class_numbers import class_names_for
from trustlora.datasets.label_files.columns import Columns, find_columns, find_path_column
from trustlora.datasets.label_files.csv_file import parse_csv
from trustlora.datasets.label_files.cvat_xml import parse_cvat
from trustlora.datasets.label_files.json_file import parse_json
from trustlora.datasets.label_files.locator import Locator, names_an_image
from trustlora.datasets.label_files.table import Row, Table
from trustlora.datasets.label_files.values import (
    as_bit,
    clean_groups,
    clean_labels,
    is_missing,
    is_number,
    labels_in,
)
from trustlora.datasets.split_names import plain_split
from trustlora.datasets.text import read_text
from trustlora.errors import InvalidInput, some

PARSERS: Mapping[str, Callable[[Path, str], Table]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), parse_csv),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), parse_json),
    ".xml": parse_cvat,
}

_TOTALS = ("total", "totals", "grand total", "sum", "count")


@dataclass(frozen=True)
class LabelFile:
    """What one label file says."""

    path: Path
    entries: list[Entry]
    description: str
    notes: list[str]
    """What the user should be told if the file is used."""
    is_guess: bool
    """Whether no heading said which column has the labels."""
    named: Collection[Path]
    """Every image that it names, with a label or not."""


def read_label_file(file: Path, classes: Collection[str], locator: Locator) -> LabelFile:
    """Reads a file by its suffix, and as CSV if that is unknown.

    A label that is one of the `classes` is taken as it is, even if it is `NA` or a number.
    """
    notes: list[str] = []
    table = PARSERS.get(file.suffix.lower(), parse_csv)(file, read_text(file, notes.append))
    if not table.rows:
        raise NoLabels(f"{file} lists no labelled images.")
    column, paths = find_path_column(table, locator)
    skipped: dict[str, list[Row]] = defaultdict(list)
    rows = []
    for row in table.rows:
        _check_one_line(table, row, column)
        if is_stray((written := row[column]).rpartition("/")[2]):
            continue
        if written in paths or names_an_image(written):
            # The reader reports a lost image, and a class that has none left is then refused.
            paths.setdefault(written, file.parent / written)
            rows.append(row)
        else:
            skipped["no image by that name" if written else "no path"].append(row)
    if rows and _is_totals_row(rows):
        skipped["totals"].append(rows.pop())
    columns = find_columns(table, column, rows)
    _check_quotes(table, columns)

    written_labels = [_written_labels(table, columns, row) for row in rows]
    distinct = {label for labels in written_labels for label in labels}
    meanings, names_file = _meanings(table, columns, distinct, classes, notes.append)
    labels = [set(filter(None, map(meanings.get, each))) for each in written_labels]
    # An image may have several rows: one for each annotator, tag or box.
    labels_of: dict[Path, set[str]] = defaultdict(set)
    for row, own in zip(rows, labels, strict=True):
        labels_of[paths[row[column]]] |= own
    groups = clean_groups({row[columns.group] for row in rows})
    entries = []
    for row, own in zip(rows, labels, strict=True):
        path = paths[row[column]]
        if not own:
            skipped[_why_unlabelled(row[columns.label])].append(row)
        elif len(labels_of[path]) > 1 and len(set(map(fold, labels_of[path]))) > 1:
            skipped["several labels for one image"].append(row)
        else:
            entries.append(
                Entry(path, min(own), groups[row[columns.group]], _split(table, row, columns))
            )
    _check_enough(table, entries, skipped.get("several labels for one image", []))
    notes += [_skipped(table, reason, own) for reason, own in skipped.items()]
    description = _describe(table, columns, names_file)
    return LabelFile(file, entries, description, notes, columns.is_guess, labels_of.keys())


def _check_one_line(table: Table, row: Row, column: int | None) -> None:
    if "\n" in row[column]:
        raise InvalidInput(f"{table.place(row)} runs on over several lines. Is a quote left open?")


def _check_quotes(table: Table, columns: Columns) -> None:
    for row in table.rows:
        for column in (columns.label, columns.group, columns.split):
            _check_one_line(table, row, column)


def _is_totals_row(rows: Sequence[Row]) -> bool:
    """Whether the last row is one of totals, in which a count happens to be an image's id."""
    *others, last = rows
    if any(map(names_an_image, last.cells)):
        return False
    marks = [column for column, cell in enumerate(last.cells) if fold(cell) in _TOTALS]
    return any(all(row[column] != last[column] for row in others) for column in marks)


def _written_labels(table: Table, columns: Columns, row: Row) -> list[str]:
    if columns.label is not None:
        return labels_in(row[columns.label])
    labels = []
    for column in columns.one_hot:
        if bit := as_bit(row[column]):
            labels.append(table.headings[column])
        elif bit is None and not is_missing(row[column]):
            raise InvalidInput(
                f"{table.place(row)} has {row[column][:80]!r} for the class "
                f"{table.headings[column]}. Use 0 or 1, or give the file a `label` column."
            )
    return labels


def _meanings(
    table: Table,
    columns: Columns,
    labels: Collection[str],
    classes: Collection[str],
    say: Callable[[str], None],
) -> tuple[Mapping[str, str | None], Path | None]:
    """The class that each label stands for, and the file that gave numbers their names."""
    meanings = clean_labels(labels, classes)
    present = {own for own in meanings.values() if own}
    numbers = {own: int(own) for own in present if len(own) < 10 and whole_number(own) == own}
    are_classes = bool(present & set(classes))
    if columns.label is None or not numbers or are_classes:
        return meanings, None
    if words := sorted(present - numbers.keys()):
        if len(numbers) > len(words) and not all(map(is_number, words)):
            say(f"{table.file} has numbers as labels, but also {some(words)}. Each is a class.")
        return meanings, None
    heading = table.headings[columns.label]
    if not (found := class_names_for(table.file, heading, set(numbers.values()), say)):
        return meanings, None
    file, names = found
    return {label: own and names.get(numbers[own]) for label, own in meanings.items()}, file


def _why_unlabelled(cell: str) -> str:
    return f"{cell!r} for a label" if 0 < len(cell) < 20 else "no label"


def _split(table: Table, row: Row, columns: Columns) -> Split | None:
    if columns.split is None:
        return None
    if not (split := plain_split(name := row[columns.split])):
        raise InvalidInput(
            f"{table.place(row)} has the split {name[:80]!r}. Use train, val or test."
        )
    return split


def _check_enough(table: Table, entries: Sequence[Entry], with_several: Sequence[Row]) -> None:
    if len(with_several) > len(entries):
        raise NoLabels(
            f"Most images have several labels, starting with {table.place(with_several[0])}. "
            "A model gives one class to an image, so list one for each, in a `label` column."
        )
    if not entries:
        raise NoLabels(f"{table.file} lists no labelled images.")


def _skipped(table: Table, reason: str, rows: Sequence[Row]) -> str:
    numbers = [str(number) for number in dict.fromkeys(row.number for row in rows)]
    unit = table.unit + "s" * (len(numbers) > 1)
    return f"Skipped {unit} {some(numbers)} of {table.file}, with {reason}."


def _describe(table: Table, columns: Columns, names_file: Path | None) -> str:
    if columns.label is None:
        labels = "a column for each class"
    elif heading := table.headings[columns.label]:
        labels = f"labels in `{heading[:80]}`"
    else:
        labels = f"labels in column {columns.label + 1}"
    return labels + (f", named by {names_file.name}" if names_file else "")
