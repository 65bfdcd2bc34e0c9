"""The optimisation loop that every stage shares. It resumes exactly where it was stopped."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import Progress
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from trustlora.errors import InvalidInput
from trustlora.images.preprocess import Pixels
from trustlora.images.views import Examples
from trustlora.model.network import Network
from trustlora.training.augment import shift_and_flip

BATCH_SIZE = 32
_WARM_UP_SHARE = 0.1
_CHECKPOINT_SECONDS = 30


@dataclass(frozen=True)
class Batch:
    views: list[Pixels]
    labels: Tensor
    position: int
    """How many examples came before it."""
    random: np.random.Generator


@dataclass(frozen=True)
class Stage:
    name: str
    trained: nn.Module
    attach: Callable[[], AbstractContextManager[None]]
    loss: Callable[[Batch], Tensor]
    learning_rate: float
    epochs: float
    seed: int
    piece_size: int


def piece_size(network: Network) -> int:
    """A CPU runs faster on pieces of a batch whose activations fit its cache."""
    is_large = network.preprocessing.input_size > 80
    return 8 if network.device.type == "cpu" and is_large else BATCH_SIZE


def rows_at(position: int, length: int, count: int, seed: int) -> np.ndarray:
    """A slice of an endless run of shuffled epochs. It needs no state, so resuming is free."""
    epoch, offset = divmod(position, count)
    epochs = range(epoch, epoch + math.ceil((offset + length) / count))
    orders = [_shuffled(count, seed, number) for number in epochs]
    return np.concatenate([orders[0][offset:][:length], *(o[:length] for o in orders[1:])])[:length]


@lru_cache(maxsize=8)  # Shuffling at every step would take time quadratic in the images.
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def favour_rare_classes(examples: Examples) -> Examples:
    """Repeats images so that a class a hundredth the size of another is seen a tenth as often."""
    _, classes, counts = np.unique(examples.labels, return_inverse=True, return_counts=True)
    repeats = np.sqrt(counts.max() / counts).round().astype(int)
    return examples.take(np.repeat(np.arange(len(examples)), repeats[classes]))


def train(stage: Stage, examples: Examples, checkpoint: Path, progress: Progress) -> None:
    steps = math.ceil(stage.epochs * len(examples) / BATCH_SIZE)
    examples = favour_rare_classes(examples)
    parameters = [p for p in stage.trained.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.01)
    first = _restore(checkpoint, stage.trained, optimizer) if checkpoint.exists() else 0
    bar = progress.add_task(f"Training {stage.name}", total=steps, completed=first)
    saved_at = time.monotonic()
    mean_loss = None

    for step in range(first, steps):
        optimizer.zero_grad()
        with stage.attach():
            loss = _accumulate(stage, examples, step, parameters[0].device)
        if not math.isfinite(loss):
            raise InvalidInput(f"Training {stage.name} diverged. Try another --seed.")
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.param_groups[0]["lr"] = stage.learning_rate * _schedule(step, steps)
        optimizer.step()

        mean_loss = loss if mean_loss is None else 0.95 * mean_loss + 0.05 * loss
        progress.update(bar, description=f"Training {stage.name}, loss {mean_loss:.3f}")
        progress.advance(bar)
        if step + 1 == steps or time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
            _save(checkpoint, stage.trained, optimizer, step + 1)
            saved_at = time.monotonic()


def _accumulate(stage: Stage, examples: Examples, step: int, device: torch.device) -> float:
    """Add up one step's gradients, and return its loss."""
    random = np.random.default_rng([stage.seed, 1, step])
    chosen = examples.take(rows_at(step * BATCH_SIZE, BATCH_SIZE, len(examples), stage.seed))
    views = [shift_and_flip(view, random) for view in chosen]
    labels = torch.from_numpy(chosen.labels).to(device)
    size = stage.piece_size
    total = 0.0
    for start in range(0, BATCH_SIZE, size):
        piece = slice(start, start + size)
        batch = Batch(views[piece], labels[piece], step * BATCH_SIZE + start, random)
        loss = stage.loss(batch) * size / BATCH_SIZE
        loss.backward()
        total += loss.item()
    return total


def _schedule(step: int, steps: int) -> float:
    """Linear warm-up, then linear decay."""
    warm_up = max(_WARM_UP_SHARE * steps, 1)
    return min((step + 1) / warm_up, (steps - step) / max(steps - warm_up, 1), 1)


def _save(path: Path, trained: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    tensors = {f"weights/{name}": value for name, value in trained.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": value for name, value in state.items()}
    unfinished = path.with_suffix(".tmp")
    save_file(tensors | {"step": torch.tensor(step)}, unfinished)
    unfinished.replace(path)


def _restore(path: Path, trained: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    tensors = load_file(path)
    trained.load_state_dict({name: tensors[f"weights/{name}"] for name in trained.state_dict()})
    state: dict[int, dict[str, Any]] = {}
    for key, value in tensors.items():
        if key.startswith("optimizer/"):
            _, index, name = key.split("/")
            state.setdefault(int(index), {})[name] = value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return int(tensors["step"])
