"""The parser for JSON and JSON Lines: records, a mapping of paths, or Label Studio's tasks."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from trustlora.datasets.entries import NotALabelFile
from trustlora.datasets.label_files.locator import names_an_image
from trustlora.datasets.label_files.table import Row, Table, heading_key
from trustlora.errors import InvalidInput, describe

_MOST_FIELDS = 200
_NEXT_RECORD = re.compile(r"\}[ \t]*[\r\n]+\{")

_Record = dict[str, Any]


class _Result(BaseModel):
    from_name: str = ""
    value: _Record = {}


class _Annotation(BaseModel):
    was_cancelled: bool = False
    result: list[_Result] = []


class _Task(BaseModel):
    """A task of Label Studio's full export. Its `predictions` are a model's, so are not read."""

    data: _Record
    annotations: list[_Annotation]


def parse_json(file: Path, text: str) -> Table:
    # pandas and Hugging Face write JSON Lines under either suffix.
    is_by_line = file.suffix.lower() != ".json" or bool(_NEXT_RECORD.search(text))
    if is_by_line and not text.lstrip().startswith("["):
        numbered = enumerate(io.StringIO(text, newline=None), 1)
        unit = "line"
        items = {n: _parse(f"{file}, line {n}", line) for n, line in numbered if line.strip()}
    else:
        unit = "item"
        items = dict(enumerate(_items(file, _parse(str(file), text)), 1))
    columns: dict[str, int] = {}
    rows = []
    for number, item in items.items():
        for record in _records(f"{file}, {unit} {number}", item):
            for name in record:
                columns.setdefault(name, len(columns))
            if len(columns) > _MOST_FIELDS:
                raise NotALabelFile(f"{file} has over {_MOST_FIELDS} fields. Keep path and label.")
            rows.append(Row(number, [_cell(record.get(name)) for name in columns]))
    return Table(file, list(columns), rows, unit)


def _parse(place: str, text: str) -> Any:
    try:
        return from_json(text)  # Unlike the standard parser, it has a limit on nesting.
    except ValueError as error:
        raise InvalidInput(f"{place} is not valid JSON: {error}. Export it again.") from None


def _items(file: Path, document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    if isinstance(document, dict):
        if any(map(names_an_image, document)):
            return [
                {"path": path} | (own if isinstance(own, dict) else {"label": own})
                for path, own in document.items()
            ]
        if len(lists := [own for own in document.values() if isinstance(own, list)]) == 1:
            return lists[0]
    raise NotALabelFile(f"{file} is not a list of objects that each have a path and a label.")


def _records(place: str, item: Any) -> Iterator[_Record]:
    """An item as flat records: itself, or one for each annotation of a Label Studio task."""
    if not isinstance(item, dict):
        raise NotALabelFile(f"{place} is not an object with a path and a label.")
    if not {"data", "annotations"} <= item.keys():
        yield item
        return
    try:
        task = _Task.model_validate(item)
    except ValidationError as error:
        problem = describe(error.errors())
        raise InvalidInput(f"{place} is not a Label Studio task. {problem}") from None
    # A label that was imported with the task is not what the annotators chose.
    data = {
        name: value
        for name, value in task.data.items()
        if names_an_image(str(value)) or heading_key(name) in ("image", "group", "split")
    }
    for annotation in [own for own in task.annotations if not own.was_cancelled] or [_Annotation()]:
        chosen = (result for result in annotation.result if "choices" in result.value)
        yield data | {result.from_name: result.value["choices"] for result in chosen}


def _cell(value: Any) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)
