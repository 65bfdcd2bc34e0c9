"""Decides at start whether a backbone also runs in int8, by checking and timing it."""

import logging
from dataclasses import dataclass
from functools import partial

import torch

from trustlora.engine import cpu
from trustlora.engine.autotune import (
    MARGIN,
    BackendChoice,
    ExecutionPath,
    best_seconds,
    cause_of,
    is_tiny_network,
    typical_mix,
)
from trustlora.engine.backends.int8 import Int8Runner, why_unsuited
from trustlora.engine.lanes import Lanes
from trustlora.engine.numerical_check import NumericalCheck
from trustlora.engine.serving_paths import Int8Use
from trustlora.errors import InvalidInput
from trustlora.model.folder import ModelInfo
from trustlora.model.network import Network
from trustlora.settings import Settings

INT8_PATH = ExecutionPath("onnx", "int8")

# Each image has a pass of its own, so a larger batch would only keep its first answers waiting.
_IMAGES_A_THREAD = 4

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Int8Choice:
    """When a backbone runs in int8, and how that measured at start."""

    use: Int8Use = "never"
    runner: Int8Runner | None = None
    batch_size: int = 1
    trial: tuple[float, float] | str | None = None
    """Its seconds for an image and floating point's, or why it was dropped. None if not tried."""


@torch.no_grad()
def choose_int8(
    model: ModelInfo,
    network: Network,
    settings: Settings,
    lanes: Lanes,
    probe: NumericalCheck,
    usual: BackendChoice,
    decided: Int8Use | None = None,
) -> Int8Choice:
    """Takes int8 where it is asked for, or where it pays against the `usual` path.

    A use that was `decided` before stands, whatever the times.
    """
    use = decided or ("always" if settings.precision == "int8" else None)
    is_open = settings.precision == "auto" and settings.backend != "torch"
    is_open = is_open and network.device.type == "cpu" and not is_tiny_network(network)
    if use == "never" or not (use or is_open):
        return Int8Choice()
    if problem := _why_not(network, settings):
        if use:
            raise InvalidInput(f"--precision int8 cannot be used: {problem}")
        return Int8Choice(trial=problem)
    try:
        runner = Int8Runner(network, lanes.threads)
        probe.check_int8(runner)
    except Exception as error:  # The exporter fails in many ways on an unusual network.
        if use:
            raise InvalidInput(f"int8 cannot be used: {cause_of(error)}") from error
        _log.warning("int8 is not used: %s", cause_of(error))
        return Int8Choice(trial=cause_of(error))

    size = min(_IMAGES_A_THREAD * lanes.threads_each, settings.max_batch_size)
    pixels, mixes = probe.batch(size), [typical_mix(model, probe)] * size
    passes = [
        partial(runner.run, pixels, mixes),
        partial(usual.runner.merged, pixels, usual.runner.network.base),
    ]
    with cpu.using_threads(lanes.threads_each):
        own, other = (seconds / size for seconds in best_seconds(passes))
    # bfloat16 is inexact too, and its time here is that of one merged mix. int8 keeps its own for
    # any number of mixes, with no merged weights in memory, so it wins a tie with bfloat16.
    margin = 1 / MARGIN if usual.path.precision == "bfloat16" else MARGIN
    if not use and own * margin >= other:
        _log.info("int8 gains nothing clear here, so only its own recalibrations use it.")
        use = "where_labelled"
    return Int8Choice(use or "where_as_good", runner, size, (own, other))


def _why_not(network: Network, settings: Settings) -> str | None:
    if network.device.type != "cpu":
        return "it is for a CPU. On CUDA, use float16."
    if settings.backend == "torch":
        return "it runs on ONNX Runtime. Drop --backend torch."
    return why_unsuited(network)
