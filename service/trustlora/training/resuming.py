"""A stage's checkpoint, from which it resumes exactly where it was stopped."""

import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

_SECONDS_BETWEEN = 30


class StageCheckpoint:
    """A module's weights and its optimiser's state, saved to one file now and then."""

    def __init__(self, path: Path, trained: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Restores the module and the optimiser from `path`, if it exists."""
        self._path, self._trained, self._optimizer = path, trained, optimizer
        self.first_step = self._restore() if path.exists() else 0
        self._saved_at = time.monotonic()

    def save_if_due(self, steps: int, *, is_last: bool) -> None:
        """Saves after the last step, and otherwise at most every `_SECONDS_BETWEEN`."""
        if not is_last and time.monotonic() - self._saved_at < _SECONDS_BETWEEN:
            return
        tensors = {f"weights/{name}": value for name, value in self._trained.state_dict().items()}
        for index, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": value for name, value in state.items()}
        unfinished = self._path.with_suffix(".tmp")
        save_file(tensors | {"step": torch.tensor(steps)}, unfinished)
        unfinished.replace(self._path)
        self._saved_at = time.monotonic()

    def _restore(self) -> int:
        tensors, trained = load_file(self._path), self._trained
        trained.load_state_dict({name: tensors[f"weights/{name}"] for name in trained.state_dict()})
        state: dict[int, dict[str, Any]] = {}
        for key, value in tensors.items():
            if key.startswith("optimizer/"):
                _, index, name = key.split("/")
                state.setdefault(int(index), {})[name] = value
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
        return int(tensors["step"])
