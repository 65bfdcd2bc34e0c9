"""What `fit` says before it trains: the splits, the time, and what they could certify."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch

from trustlora.calibration.summary import describe_held_out
from trustlora.model.network import Network
from trustlora.training.loop import BATCH_SIZE, piece_size
from trustlora.training.lora import TrainableLora
from trustlora.training.options import FitOptions
from trustlora.training.semantic import OUTLIERS_PER_KNOWN
from trustlora.training.splits import Splits
from trustlora.training.stages import ADAPTER_RANK
from trustlora.training.start import Start
from trustlora.training.task import PROBE_IMAGES

_MOST_ROWS = 20
_AUGMIX_VIEWS = 3


def describe_splits(start: Start, splits: Splits, options: FitOptions) -> str:
    network, held_out = start.network, splits.held_out
    lines = [
        f"{len(start.labels):,} classes, seen at {network.preprocessing.view_size} px, "
        f"on {network.device.type}."
    ]
    if options.no_adapters and start.reference.is_classifier:
        lines.append("Nothing is trained.")
    else:
        kind = "synthetic outliers" if splits.synthetic_outliers else "outliers"
        outliers = "" if options.no_adapters else f" and {len(splits.outliers):,} {kind}"
        lines.append(f"Training on {len(splits.training):,} images{outliers}.")
    if len(splits.test):
        lines.append(f"Leaving {len(splits.test):,} test images for `trustlora evaluate`.")
    lines += _class_table(start.labels, splits)
    return "\n".join([*lines, describe_held_out(held_out, start.labels, options.defaults)])


def _class_table(labels: list[str], splits: Splits) -> list[str]:
    training, known = (
        np.bincount(examples.labels, minlength=len(labels))
        for examples in (splits.training, splits.held_out.known)
    )
    rarest = np.sort(np.argsort(training + known, kind="stable")[:_MOST_ROWS])
    lines = ["  training  calibration  class"]
    lines += [f"  {training[i]:>8,}  {known[i]:>11,}  {labels[i]}" for i in rarest]
    return lines + [f"  and {len(labels) - _MOST_ROWS:,} larger classes"] * (
        len(labels) > _MOST_ROWS
    )


def describe_time(start: Start, splits: Splits, options: FitOptions, tables: int) -> str:
    """From the speed of a few images on this machine."""
    images = len(splits.training)
    forward = len(splits.held_out) * (1 + (tables - 1) * options.table_share)
    trained = 0.0
    if not start.reference.is_classifier:
        forward += min(images, PROBE_IMAGES)
        trained += max(options.epochs * images, BATCH_SIZE)
    if not options.no_adapters:
        views = _AUGMIX_VIEWS + 1 + OUTLIERS_PER_KNOWN
        trained += max(options.adapter_epochs * images, BATCH_SIZE) * views
    seconds = forward * _seconds_per_image(start.network, train=False)
    if trained:
        seconds += trained * _seconds_per_image(start.network, train=True)
    return f"That should take {_duration(seconds)}."


def _seconds_per_image(network: Network, *, train: bool) -> float:
    size, count = network.preprocessing.input_size, piece_size(network)
    pixels = np.zeros((count, size, size, 3), np.uint8)
    if not train:
        with torch.no_grad():
            return _timed(lambda: network(pixels)[0].cpu()) / count
    lora = TrainableLora(network.backbone, ADAPTER_RANK, train_a=False, seed=0).to(network.device)
    with lora.attached(network.backbone):
        # Copying a gradient back waits for the device.
        return (
            _timed(lambda: torch.autograd.grad(network(pixels)[0].sum(), lora.b[0])[0].cpu())
            / count
        )


def _timed(work: Callable[[], object]) -> float:
    work()  # The first call pays for set-up.
    begun = time.perf_counter()
    work()
    return time.perf_counter() - begun


def _duration(seconds: float) -> str:
    if seconds < 60:
        return "under a minute"
    if seconds < 2 * 3600:
        return f"about {math.ceil(seconds / 60)} minutes"
    return f"about {seconds / 3600:.0f} hours"
