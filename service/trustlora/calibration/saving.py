"""A model folder's calibration: its tables, images and fingerprints."""

import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from trustlora.calibration.held_out import HeldOut
from trustlora.calibration.held_out_file import INDEX_FILE, VIEWS_FILE, write_held_out
from trustlora.decision.table import Table
from trustlora.model.fingerprints import Fingerprints, write_fingerprints
from trustlora.model.manifest import FORMAT_VERSION, HeldOutReference, Manifest
from trustlora.model.table_file import serialise_table


def save_calibration(
    folder: Path,
    manifest: Manifest,
    tables: Mapping[str, Table],
    images: HeldOut | None,
    fingerprints: Fingerprints,
    under: str = "",
) -> Manifest:
    """Writes the files, and returns the manifest that names them, which the caller writes last."""
    root = PurePosixPath(under)
    (folder / root / "tables").mkdir(parents=True, exist_ok=True)
    paths = [str(root / "tables" / f"{name}.safetensors") for name in tables]
    for path, table in zip(paths, tables.values(), strict=True):
        (folder / path).write_bytes(serialise_table(table))
    held_out = None
    if images is not None:
        held_out = HeldOutReference(path=str(root / "held-out"), digest=images.digest())
        write_held_out(folder / held_out.path, images)
    seen = str(root / "fingerprints.safetensors")
    write_fingerprints(folder / seen, fingerprints)
    changes = {"tables": paths, "held_out": held_out, "fingerprints": seen}
    if images is None:  # The folder is to hold no pictures at all.
        changes["training_sample"] = None
    return manifest.model_copy(update=changes | {"format_version": FORMAT_VERSION})


def remove_calibration(folder: Path, old: Manifest, *kept: Manifest) -> None:
    """Deletes the files that only `old` names, so that images do not outlive their use."""
    for relative in _files(old).difference(*map(_files, kept)):
        path = (folder / relative).resolve()
        if path.is_relative_to(folder.resolve()):
            path.unlink(missing_ok=True)
            with suppress(OSError):  # Stops at the first folder that is not empty.
                for parent in path.parents:
                    parent.rmdir()


def new_subfolder() -> str:
    return f"calibration-{secrets.token_hex(4)}"


def remove_abandoned(folder: Path, *kept: Manifest) -> None:
    """Deletes calibrations that no manifest names, as after going back to an earlier one."""
    named = {PurePosixPath(path).parts[0] for manifest in kept for path in manifest.tables}
    for path in folder.glob("calibration-" + "[0-9a-f]" * 8):
        if path.name not in named and (path / "tables").is_dir():
            shutil.rmtree(path)


def _files(manifest: Manifest) -> set[str]:
    files = {*manifest.tables, *filter(None, [manifest.fingerprints, manifest.training_sample])}
    if manifest.held_out:
        files |= {f"{manifest.held_out.path}/{name}" for name in (INDEX_FILE, VIEWS_FILE)}
    return files
