"""Checks where a result is to go before the slow work, so that nothing is lost."""

from pathlib import Path

from trustlora.errors import Conflict, InvalidInput
from trustlora.model.manifest import Manifest


def check_free(folder: Path, *, may_replace: bool) -> None:
    if blocker := next((p for p in (folder, *folder.parents) if p.is_file()), None):
        raise InvalidInput(f"{blocker} is a file. Name a folder to write to.")
    if folder.exists() and any(folder.iterdir()) and not may_replace:
        raise Conflict(f"{folder} is not empty. Pick another folder, or pass --overwrite.")


def check_free_for_adapter(
    folder: Path, model: Path, manifest: Manifest, *, may_replace: bool
) -> None:
    parts = ["", *manifest.adapters.values(), *filter(None, [manifest.task_delta])]
    if folder.resolve() in {(model / part).resolve() for part in parts}:
        raise Conflict(
            f"{folder} is part of the model, whose tables depend on it. Write the adapter to "
            "another folder, and upload it."
        )
    check_free(folder, may_replace=may_replace)
