"""Data sets written as files, and read back as plain values. Listing opens no image."""

import csv
import io
import json
import zipfile

from trustlora.datasets.listing import read_listing

CLASSES = ("cat", "ship", "truck")
# (split, id, label). The ids of one split come again in the next, with other labels.
IMAGES = [
    (split, str(number), CLASSES[(number + shift) % 3])
    for shift, split in enumerate(("train", "val", "test"))
    for number in range(1, 7)
]


def of(*splits):
    return [image for image in IMAGES if image[0] in splits]


def write(root, files):
    """Writes a mapping of paths to text or bytes, or a list of paths as empty files."""
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files, b"")).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def as_csv(*rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(source, classes=()):
    """A listing's (file's content, label, split) triples in order, and its notes as one text."""
    notes = []
    entries = read_listing(source, notes.append, classes).entries
    found = [(entry.path.read_text(), entry.label, entry.split) for entry in entries]
    return sorted(found, key=str), "\n".join(notes)


def labels_of(source, classes=()):
    return sorted({label for _, label, _ in read(source, classes)[0]})
