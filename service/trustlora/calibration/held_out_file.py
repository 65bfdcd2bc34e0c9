"""Calibration images as they are stored: an index, and the views in its order."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from safetensors.numpy import load, save

from trustlora.calibration.held_out import HeldOut
from trustlora.datasets.views import UNKNOWN, CheckedViewFile, Examples, ViewFile
from trustlora.images.preprocess import Pixels
from trustlora.lora.peft_files import metadata_of
from trustlora.model.folder import ModelInfo, reading

INDEX_FILE = "index.safetensors"
VIEWS_FILE = "views.npy"

_FACTS = ("real_unknowns", "unseen", "seed", "edition", "is_small")


def stored_views(held_out: HeldOut) -> Iterator[Pixels]:
    return iter(held_out.known + held_out.unknown)


def serialise_index(held_out: HeldOut) -> bytes:
    both = held_out.known + held_out.unknown
    roles = np.concatenate([held_out.known_roles, held_out.unknown_roles])
    facts = json.dumps({name: getattr(held_out, name) for name in _FACTS})
    return save({"labels": both.labels, "groups": both.groups, "roles": roles}, {"facts": facts})


def parse_index(index: bytes, views: ViewFile) -> HeldOut:
    arrays = load(index)
    labels, roles = arrays["labels"], arrays["roles"]
    if len(views) != len(labels):
        raise ValueError(f"it has {len(views):,} of {len(labels):,} images")
    both = Examples(views, np.arange(len(labels)), labels, arrays["groups"])
    known = labels != UNKNOWN
    facts = json.loads(metadata_of(index)["facts"])
    return HeldOut(both.take(known), both.take(~known), roles[known], roles[~known], **facts)


def write_held_out(folder: Path, held_out: HeldOut) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / INDEX_FILE).write_bytes(serialise_index(held_out))
    shape = (len(held_out.known) + len(held_out.unknown), *next(iter(held_out.known)).shape)
    # A new file, since a running service may still be reading the old one.
    (folder / VIEWS_FILE).unlink(missing_ok=True)
    with (folder / VIEWS_FILE).open("wb") as file:
        npy.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        for view in stored_views(held_out):
            file.write(view.tobytes())


def open_model_images(model: ModelInfo) -> HeldOut | None:
    """Opens a model's calibration images, if it keeps them.

    Done at load, so that the folder can be calibrated again, or deleted, while it is being served.
    """
    kept, size = model.manifest.held_out, model.manifest.preprocessing.view_size
    return open_held_out(model.folder / kept.path, size, kept.digest) if kept else None


def open_held_out(folder: Path, view_size: int, digest: str) -> HeldOut:
    """Opens a stored calibration set and checks its digest. The caller closes its file.

    The digest is each view's first read, so every later one gives what was checked, or raises.
    """
    with reading(folder):
        file = (folder / VIEWS_FILE).open("rb")
        try:
            npy.read_magic(file)
            npy.read_array_header_1_0(file)
            views = CheckedViewFile(view_size, file)
            held_out = parse_index((folder / INDEX_FILE).read_bytes(), views)
            if held_out.digest() != digest:
                raise ValueError("these are not the images that the tables were made from")
        except BaseException:
            file.close()
            raise
    return held_out
