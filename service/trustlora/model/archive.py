"""A model folder as a self-contained set of files, and as a zip. It needs no torch."""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import IO, Any

from trustlora.errors import InvalidModel, TooLarge, some
from trustlora.zips import UNREADABLE, Members, extract, safe_members, stays_inside, unpacked_size

MANIFEST_FILE = "model.json"
BACKBONE_FILES = ["config.json", "preprocessor_config.json", "model*.safetensors", "*.index.json"]

_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
_IMAGE_FILES = ["index.safetensors", "views.npy"]
_MOST_ENTRIES = 20_000


def model_files(folder: Path, *, confined: bool = False) -> dict[str, Path | bytes]:
    """The files that a model's manifest names, by the paths that make them a whole folder.

    What lies outside the folder, such as a local backbone, is given a place inside it, and the
    manifest is rewritten to match. With `confined` that is refused instead.
    """
    files: dict[str, Path | bytes] = {}

    def take(path: str, patterns: Iterable[str] = ()) -> str:
        inside = PurePosixPath(path)
        if not stays_inside(path):
            if confined:
                raise InvalidModel(
                    f"{MANIFEST_FILE} names {path[:200]!r}, which is outside the model's folder. "
                    "Send the model with `trustlora push`, which packs such files too."
                )
            inside = PurePosixPath("packed", str(len(files)), (folder / path).resolve().name)
        found = [own for pattern in patterns for own in sorted((folder / path).glob(pattern))]
        files.update({str(inside / own.name): own for own in found if own.is_file()})
        if not patterns and (folder / path).is_file():
            files[str(inside)] = folder / path
        elif not found:
            raise InvalidModel(f"{folder / path} is missing, although {MANIFEST_FILE} names it.")
        return str(inside)

    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST_FILE).read_bytes())
        backbone = manifest["backbone"]
        if backbone.get("bundled") is not None or backbone["revision"] is None:
            backbone["bundled"] = take(backbone.get("bundled") or backbone["name"], BACKBONE_FILES)
        for field in ("head", "fingerprints", "task_delta", "training_sample"):
            if manifest.get(field) is not None:
                patterns = _ADAPTER_FILES if field == "task_delta" else []
                manifest[field] = take(manifest[field], patterns)
        for name, path in manifest["adapters"].items():
            manifest["adapters"][name] = take(path, _ADAPTER_FILES)
        manifest["tables"] = [take(path) for path in manifest["tables"]]
        if images := manifest.get("held_out"):
            images["path"] = take(images["path"], _IMAGE_FILES)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidModel(
            f"{folder} is not a model folder ({MANIFEST_FILE}: {error}). "
            "Make one with `trustlora fit`."
        ) from None
    return files | {MANIFEST_FILE: json.dumps(manifest, indent=2).encode()}


def pack(folder: Path, file: IO[bytes]) -> None:
    """Writes a model folder as a zip that needs nothing else but a backbone from the hub."""
    with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        for path, content in model_files(folder).items():
            if isinstance(content, bytes):
                archive.writestr(path, content)
            else:
                archive.write(content, path)


def unpack(file: IO[bytes], folder: Path, most_bytes: int) -> None:
    """Extracts a zip's model into an empty folder, however many folders the zip has around it."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = _model_entries(archive)
            if (size := unpacked_size(entries)) > most_bytes:
                raise TooLarge(
                    f"Unpacked, the model is {size:,} bytes, over the limit of {most_bytes:,}. "
                    "Raise --max-model-bytes."
                )
            extract(archive, entries, folder)
    except UNREADABLE as error:
        raise InvalidModel(
            f"The upload is not a readable zip ({str(error)[:200] or 'it is cut off'}). "
            "Send a zip of a model folder as the body, or use `trustlora push`."
        ) from None


def _model_entries(archive: zipfile.ZipFile) -> Members:
    """The files in the folder that has the manifest, by their paths in it."""
    if len(archive.infolist()) > _MOST_ENTRIES:
        raise TooLarge(f"The zip has over {_MOST_ENTRIES:,} files. Pack the model folder alone.")
    files = safe_members(archive, InvalidModel)
    manifests = [path for path in files if path.name == MANIFEST_FILE]
    depth = min((len(path.parts) for path in manifests), default=0)
    roots = [path.parent for path in manifests if len(path.parts) == depth]
    if not roots:
        raise InvalidModel(f"The zip has no {MANIFEST_FILE}. Pack a folder that `fit` made.")
    if len(roots) > 1:
        raise InvalidModel(f"The zip has several models: {some([*map(str, roots)])}. Send one.")
    (root,) = roots
    return {path.relative_to(root): own for path, own in files.items() if root in path.parents}
