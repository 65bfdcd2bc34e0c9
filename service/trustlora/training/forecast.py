"""What `fit` says before it trains: the splits, the time, and what they could certify."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from trustlora.calibration.summary import describe_held_out
from trustlora.engine.cpu import kernels_for
from trustlora.model.network import Network
from trustlora.training.loop import Batch, backward_in_pieces, piece_size
from trustlora.training.lora import TrainableLora
from trustlora.training.options import FitOptions
from trustlora.training.splits import Splits
from trustlora.training.stages import ADAPTER_RANK
from trustlora.training.start import Start

_MOST_ROWS = 20
_THROUGH_FEEDBACK = (
    "For a certificate, serve it, have people label the answers marked `audit`, and recalibrate "
    "the tenant. Or give `trustlora calibrate` images that it never saw."
)
NAMES_ALONE = (
    "Class names alone set no threshold, so the default policy rejects every answer. "
    + _THROUGH_FEEDBACK
)


@dataclass(frozen=True)
class Workload:
    """How much computing a training method needs, for the estimate of its time."""

    forward: float
    """Images through the network."""
    trained: float
    """Images through it and back."""
    other_seconds: float = 0


def describe_splits(start: Start, splits: Splits, options: FitOptions) -> str:
    network, held_out = start.network, splits.held_out
    lines = [
        f"{len(start.labels):,} classes, seen at {network.preprocessing.view_size} px, "
        f"on {network.device.type}."
    ]
    if options.method == "zero-shot" or (options.no_adapters and start.reference.is_classifier):
        lines.append("Nothing is trained.")
    else:
        kind = "synthetic outliers" if splits.synthetic_outliers else "outliers"
        outliers = "" if options.no_adapters else f" and {len(splits.outliers):,} {kind}"
        lines.append(f"Training on {len(splits.training):,} images{outliers}.")
    if len(splits.test):
        lines.append(f"Leaving {len(splits.test):,} test images for `trustlora evaluate`.")
    if options.uses_prompt and not held_out.unseen:
        verdict = (
            "So few images certify nothing. They also calibrate the prompt that they tuned, so "
            "its thresholds are `estimated`, and may be far off."
        )
        return "\n".join([*lines, verdict, _THROUGH_FEEDBACK])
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
    hidden = len(labels) - _MOST_ROWS
    return [*lines, f"  and {hidden:,} larger classes"] if hidden > 0 else lines


def describe_time(network: Network, work: Workload, calibration_images: float) -> str:
    """A sentence on how long the run should take, from timing a few images."""
    forward = work.forward + calibration_images
    seconds = work.other_seconds + forward * _seconds_per_image(network, train=False)
    if work.trained:
        seconds += work.trained * _seconds_per_image(network, train=True)
    return f"That should take {_duration(seconds)}."


def _seconds_per_image(network: Network, *, train: bool) -> float:
    size, count = network.preprocessing.input_size, piece_size(network)
    pixels = np.zeros((count, size, size, 3), np.uint8)
    if not train:
        with torch.no_grad(), kernels_for(network.device):
            return seconds_of(lambda: network(pixels)[0].cpu()) / count
    lora = TrainableLora(network.backbone, ADAPTER_RANK, train_a=False, seed=0).to(network.device)
    labels, places = torch.zeros(count, dtype=torch.int64, device=network.device), np.arange(count)
    batch = Batch(list(pixels), labels, places, 0, np.random.default_rng(0))
    both = seconds_of(lambda: backward_in_pieces(network, lora, partial(_any_loss, network), batch))
    return both / count


def _any_loss(network: Network, batch: Batch) -> torch.Tensor:
    return network(np.stack(batch.views))[0].sum()


def seconds_of(work: Callable[[], object]) -> float:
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
