"""The folder in which an unfinished `fit` or `adapt` keeps its progress."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors.numpy import load_file, save_file

from trustlora.calibration.tables import Outputs
from trustlora.errors import Conflict


class Checkpoints:
    """The `<out>.partial` folder of one run, with the recipe that it was started with."""

    def __init__(self, out: Path) -> None:
        out = out.resolve()
        self.folder = out.with_name(f"{out.name}.partial")
        self._recipe = self.folder / "recipe.json"

    def claim(self, recipe: dict[str, object]) -> bool:
        """Takes the folder for this recipe, and returns whether there is a run to resume.

        A run with another recipe is refused, never mixed in.
        """
        if not self._recipe.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            unfinished = self._recipe.with_suffix(".tmp")
            if set(self.folder.iterdir()) - {unfinished}:
                raise Conflict(f"{self.folder} is needed for checkpoints, but holds other files.")
            unfinished.write_text(json.dumps(recipe))
            unfinished.replace(self._recipe)
            return False
        earlier = json.loads(self._recipe.read_text())
        if changed := [key for key in recipe | earlier if earlier.get(key) != recipe.get(key)]:
            raise Conflict(
                f"{self.folder} holds an unfinished run with other {', '.join(changed)}. "
                "Repeat that command, with the release that began it, or delete the folder."
            )
        return True

    def outputs(self, name: str, compute: Callable[[], Outputs]) -> Outputs:
        """The arrays that `compute` returns, saved under `name` so that it runs only once."""
        # Earlier releases wrote `outputs-*`, with the head's scores as columns of the features.
        path = self.folder / f"arrays-{name}.safetensors"
        if not path.exists():
            save_file(
                {str(i): array for i, array in enumerate(compute())}, path.with_suffix(".tmp")
            )
            path.with_suffix(".tmp").replace(path)
        saved = load_file(path)
        return tuple(saved[str(i)] for i in range(len(saved)))

    def begin_saving(self, *destinations: Path) -> None:
        for destination in destinations:
            self._mark(destination).touch()

    def was_saving(self, destination: Path) -> bool:
        """Whether a run was stopped as it wrote there, so that the files there are its own."""
        return self._mark(destination).exists()

    def _mark(self, destination: Path) -> Path:
        return self.folder / f"saving-{hashlib.sha256(bytes(destination.resolve())).hexdigest()}"

    def discard(self) -> None:
        shutil.rmtree(self.folder)
