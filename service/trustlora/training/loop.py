"""The optimisation loop that every LoRA stage shares."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor, nn

from trustlora.datasets.views import Examples
from trustlora.decision.arrays import Integers
from trustlora.engine.cpu import has_bfloat16, kernels_for
from trustlora.errors import InvalidInput
from trustlora.images.preprocess import Pixels
from trustlora.model.network import Network
from trustlora.training.augment import shift_and_flip
from trustlora.training.lora import TrainableLora
from trustlora.training.resuming import StageCheckpoint

BATCH_SIZE = 32
_WARM_UP_SHARE = 0.1


@dataclass(frozen=True)
class Batch:
    """One step's augmented views, with their `(n,)` labels on the device."""

    views: list[Pixels]
    labels: Tensor
    indices: Integers
    """The views' places in their file."""
    position: int
    """How many examples came before it."""
    random: np.random.Generator


Loss = Callable[[Batch], Tensor]


@dataclass(frozen=True)
class Stage:
    """One run of the training loop: what it trains, on which loss, and for how long."""

    name: str
    trained: nn.Module
    backward: Callable[[Batch], float]
    """Leaves a batch's gradients on `trained`, and returns its loss."""
    learning_rate: float
    epochs: float
    seed: int
    batch_size: int = BATCH_SIZE


def piece_size(network: Network) -> int:
    """The micro-batch size. A CPU runs faster on pieces whose activations fit its cache."""
    return 8 if _is_slow(network) else BATCH_SIZE


def _training_dtype(network: Network) -> torch.dtype:
    """The precision of the products. Weights, and all that sets a threshold, stay in float32."""
    return torch.bfloat16 if _is_slow(network) and has_bfloat16() else torch.float32


def _is_slow(network: Network) -> bool:
    return network.device.type == "cpu" and network.preprocessing.input_size > 80


def rows_at(position: int, length: int, count: int, seed: int) -> np.ndarray:
    """`length` row numbers from an endless run of shuffled epochs, starting at `position`.

    It needs no state, so resuming is free.
    """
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
    """Runs a stage with AdamW, resuming from `checkpoint` if that exists."""
    steps = math.ceil(stage.epochs * len(examples) / stage.batch_size)
    examples = favour_rare_classes(examples)
    parameters = [p for p in stage.trained.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.01)
    run = StageCheckpoint(checkpoint, stage.trained, optimizer)
    bar = progress.add_task(f"Training {stage.name}", total=steps, completed=run.first_step)
    mean_loss = None

    for step in range(run.first_step, steps):
        optimizer.zero_grad()
        loss = stage.backward(_batch(stage, examples, step, parameters[0].device))
        if not math.isfinite(loss):
            raise InvalidInput(f"Training {stage.name} diverged. Try another --seed.")
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.param_groups[0]["lr"] = stage.learning_rate * _schedule(step, steps)
        optimizer.step()

        mean_loss = loss if mean_loss is None else 0.95 * mean_loss + 0.05 * loss
        progress.update(bar, description=f"Training {stage.name}, loss {mean_loss:.3f}")
        progress.advance(bar)
        run.save_if_due(step + 1, is_last=step + 1 == steps)


def _batch(stage: Stage, examples: Examples, step: int, device: torch.device) -> Batch:
    random, position = np.random.default_rng([stage.seed, 1, step]), step * stage.batch_size
    chosen = examples.take(rows_at(position, stage.batch_size, len(examples), stage.seed))
    views = [shift_and_flip(view, random) for view in chosen]
    labels = torch.from_numpy(chosen.labels).to(device)
    return Batch(views, labels, chosen.indices, position, random)


def backward_in_pieces(network: Network, lora: TrainableLora, loss: Loss, batch: Batch) -> float:
    """Accumulates a batch's gradients over micro-batches, and returns its loss."""
    size, total, dtype = piece_size(network), 0.0, _training_dtype(network)
    with lora.attached(network.backbone, dtype):
        for start in range(0, len(batch.views), size):
            rows = slice(start, start + size)
            columns = batch.views[rows], batch.labels[rows], batch.indices[rows]
            piece = Batch(*columns, batch.position + start, batch.random)
            halved = torch.autocast("cpu", enabled=dtype == torch.bfloat16, cache_enabled=False)
            with kernels_for(network.device), halved:
                part = loss(piece) * size / len(batch.views)
            part.backward()
            total += part.item()
    return total


def cosine_decay(rate: float, step: int, steps: int) -> float:
    return rate * (1 + math.cos(math.pi * step / steps)) / 2


def _schedule(step: int, steps: int) -> float:
    """Linear warm-up, then linear decay."""
    warm_up = max(_WARM_UP_SHARE * steps, 1)
    return min((step + 1) / warm_up, (steps - step) / max(steps - warm_up, 1), 1)
