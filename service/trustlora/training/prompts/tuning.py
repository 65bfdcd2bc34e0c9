"""Tunes a context on image features that are computed once."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn import functional

from trustlora.datasets.views import Examples
from trustlora.engine.cpu import kernels_for
from trustlora.errors import InvalidInput
from trustlora.model.network import Network, tensor_cores
from trustlora.training.loop import BATCH_SIZE, cosine_decay, piece_size
from trustlora.training.prompts.gacoop import Direction, background_loss
from trustlora.training.prompts.text import TextTower
from trustlora.training.resuming import StageCheckpoint

# The papers' rate is for CLIP. It hardly moves SigLIP's prompt, whose token vectors are far longer.
_CLIP_RATE, _SIGLIP_RATE = 0.002, 0.2


@dataclass(frozen=True)
class Embeddings:
    """Images as unit vectors: features `(n, width)` and patches `(n, patches, width)`.

    The patches are in float16, as there are hundreds to an image.
    """

    features: Tensor
    patches: Tensor
    labels: Tensor


@torch.no_grad()
def embed(network: Network, examples: Examples, progress: Progress) -> Embeddings:
    size, features, patches = piece_size(network), [], []
    for views in progress.track(examples.batches(size), description="Embedding images"):
        images = network.normalise(network.preprocessing.batch(views))
        with kernels_for(images.device):
            whole, local = network.backbone.with_patches(images)
        features.append(functional.normalize(whole, dim=-1))
        patches.append(functional.normalize(local, dim=-1).half())
    labels = torch.from_numpy(examples.labels).to(network.device)
    return Embeddings(torch.cat(features), torch.cat(patches), labels)


class Prompt(nn.Module):
    """The context that is being tuned, with counts of its steps."""

    steps: Tensor
    conflicts: Tensor
    """The steps in which G_i and G_o opposed each other."""

    def __init__(self, text: TextTower) -> None:
        super().__init__()
        self.context = nn.Parameter(text.start)
        for name in ("steps", "conflicts"):
            self.register_buffer(name, torch.tensor(0, device=self.context.device))


def gradients(text: TextTower, context: Tensor, shots: Embeddings, rows: Tensor) -> list[Tensor]:
    """G_i and G_o: the context's gradients of the classification loss and of the regulariser."""
    classes, labels = text.scale * text.for_gradients(context).T, shots.labels[rows]
    losses = (
        functional.cross_entropy(shots.features[rows] @ classes, labels),
        background_loss(shots.patches[rows].float() @ classes, labels),
    )
    return [torch.autograd.grad(loss, context, retain_graph=True)[0] for loss in losses]


def step_count(images: int, epochs: float) -> int:
    return math.ceil(epochs * math.ceil(images / BATCH_SIZE))


@tensor_cores()
def tune(
    text: TextTower,
    shots: Embeddings,
    direction: Direction,
    epochs: float,
    seed: int,
    checkpoint: Path,
    progress: Progress,
    learning_rate: float | None = None,
) -> Prompt:
    if learning_rate is None:
        learning_rate = _CLIP_RATE if text.is_clip else _SIGLIP_RATE
    prompt, count = Prompt(text), len(shots.labels)
    optimizer = torch.optim.SGD(prompt.parameters(), learning_rate, momentum=0.9, weight_decay=5e-4)
    run, steps = StageCheckpoint(checkpoint, prompt, optimizer), step_count(count, epochs)
    bar = progress.add_task("Tuning the prompt", total=steps, completed=run.first_step)
    for step in range(run.first_step, steps):
        epoch, turn = divmod(step, step_count(count, 1))
        order = torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(count))
        rows = order.tensor_split(step_count(count, 1))[turn]
        inside, outside = gradients(text, prompt.context, shots, rows)
        prompt.steps += 1
        prompt.conflicts += (inside * outside).sum() < 0
        prompt.context.grad = direction(inside, outside)
        optimizer.param_groups[0]["lr"] = cosine_decay(learning_rate, step, steps)
        optimizer.step()
        if not prompt.context.isfinite().all():
            raise InvalidInput("Tuning the prompt diverged. Try another --seed.")
        progress.advance(bar)
        run.save_if_due(step + 1, is_last=step + 1 == steps)
    return prompt
