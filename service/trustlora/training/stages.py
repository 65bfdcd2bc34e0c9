"""TrustLoRA's three stages: the task delta and head, then each adapter on that frozen base."""

from functools import partial
from pathlib import Path

from rich.progress import Progress
from torch import nn

from trustlora.images.views import Examples
from trustlora.lora.adapter import Adapter
from trustlora.model.network import Network
from trustlora.training.covariate import covariate_loss
from trustlora.training.loop import Stage, train
from trustlora.training.lora import TrainableLora
from trustlora.training.semantic import semantic_loss
from trustlora.training.task import start_head, task_loss

_TASK_RANK = 8
_TASK_LEARNING_RATE = 6e-4
_ADAPTER_RANK = 4
_ADAPTER_LEARNING_RATE = 7e-4


def train_base(
    network: Network, examples: Examples, epochs: float, seed: int, work: Path, progress: Progress
) -> Adapter:
    """Turns `network` into the base, and returns the task delta that it absorbed."""
    checkpoint = work / "task.safetensors"
    if not checkpoint.exists():
        start_head(network, examples, seed, progress)
    lora = TrainableLora(network.backbone, _TASK_RANK, train_a=True, seed=seed).to(network.device)
    trained = nn.ModuleDict({"lora": lora, "head": network.head.requires_grad_(True)})
    attach, loss = partial(lora.attached, network.backbone), partial(task_loss, network)
    stage = Stage("the task", trained, attach, loss, _TASK_LEARNING_RATE, epochs, seed)
    train(stage, examples, checkpoint, progress)
    network.head.requires_grad_(False)
    delta = lora.adapter()
    network.absorb(delta)
    return delta


def train_adapters(
    network: Network,
    examples: Examples,
    outliers: Examples,
    epochs: float,
    seed: int,
    work: Path,
    progress: Progress,
) -> dict[str, Adapter]:
    losses = {
        "covariate": partial(covariate_loss, network),
        "semantic": partial(semantic_loss, network, outliers, seed + 3),
    }
    adapters = {}
    # A seed each, so that the adapters project onto different random directions.
    for own_seed, (name, loss) in enumerate(losses.items(), start=seed + 1):
        lora = TrainableLora(network.backbone, _ADAPTER_RANK, train_a=False, seed=own_seed)
        attach = partial(lora.to(network.device).attached, network.backbone)
        stage = Stage(name, lora, attach, loss, _ADAPTER_LEARNING_RATE, epochs, own_seed)
        train(stage, examples, work / f"{name}.safetensors", progress)
        adapters[name] = lora.adapter()
    return adapters
