"""The parser for "CVAT for images" XML, in which an image's tag is its class."""

import os
from pathlib import Path
from xml.parsers import expat

from trustlora.datasets.entries import NotALabelFile
from trustlora.datasets.label_files.table import Row, Table
from trustlora.datasets.split_names import split_in
from trustlora.errors import InvalidInput

_MOST_DEPTH = 32


def parse_cvat(file: Path, text: str) -> Table:
    """A row for each tag, and an unlabelled one for each image that has none."""
    parser = expat.ParserCreate()
    parents: list[str] = []
    images: list[tuple[int, dict[str, str], list[str]]] = []

    def start(name: str, attributes: dict[str, str]) -> None:
        parents.append(name)
        if parents[0] != "annotations":
            raise NotALabelFile(f'{file} is not XML of the kind "CVAT for images".')
        if len(parents) > _MOST_DEPTH:
            raise InvalidInput(f"{file} is nested over {_MOST_DEPTH} deep, as no CVAT export is.")
        if parents[1:] == ["image"]:
            images.append((parser.CurrentLineNumber, attributes, []))
        elif parents[1:] == ["image", "tag"]:
            images[-1][2].append(attributes.get("label", "").strip())

    def refuse_doctype(*_: object) -> None:
        # Its entities could expand without bound, or name other files.
        raise InvalidInput(f"{file} has a DOCTYPE, as no CVAT export does. Remove it.")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: parents.pop()
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(text.lstrip(), True)
    except expat.ExpatError as error:
        raise InvalidInput(f"{file} is not valid XML: {error}. Export it again.") from None
    if not any(tags for _, _, tags in images):
        raise InvalidInput(
            f"{file} has no image with a tag, and boxes and tracks are no classes. Tag each image, "
            'and export as "CVAT for images".'
        )
    has_splits = any(split_in(image.get("subset", "")) for _, image, _ in images)
    rows = []
    for line, image, tags in images:
        name, subset = image.get("name", ""), image.get("subset", "")
        # Two subsets may each have an image of one name.
        if subset and os.path.isdir(file.parent / "images" / subset):
            name = f"images/{subset}/{name}"
        rows += [Row(line, [name, tag, split_in(subset) or "train"]) for tag in tags or [""]]
    return Table(file, ["path", "label", "split"] if has_splits else ["path", "label"], rows)
