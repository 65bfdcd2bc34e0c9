"""Autotuning: picks the back end and precision by checking and timing each on this machine."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from trustlora.engine import cpu
from trustlora.engine.backends.cuda_graphs import BrokenCapture, GraphRunner, cuda_recorder
from trustlora.engine.backends.eager import EagerRunner, Runner, warmed_sizes
from trustlora.engine.backends.int8 import is_convolutional
from trustlora.engine.backends.onnx import OnnxRunner
from trustlora.engine.backends.onnx_constant import ConstantGraph
from trustlora.engine.backends.onnx_sessions import installed_wheels, why_unusable
from trustlora.engine.banks import AdapterBankCache
from trustlora.engine.cache import least_bytes_for_constants
from trustlora.engine.cost_model import CostModel, PassCost
from trustlora.engine.fast_network import FastNetwork, Outputs
from trustlora.engine.lanes import Lanes
from trustlora.engine.numerical_check import NumericalCheck
from trustlora.errors import InvalidInput
from trustlora.lora.mix import Mix, coefficients
from trustlora.model.folder import ModelInfo
from trustlora.model.network import Network
from trustlora.settings import Settings

# A later path is less exact or less simple, so it must win clearly.
MARGIN = 1.1
# Such a network takes less time than its requests' handling, so there is nothing to win.
_TINY_PARAMETERS = 500_000
# On a CPU larger batches are no quicker by the image, and only make the next request wait.
_LONGEST_CPU_BATCH_SECONDS = 0.4
_FEWEST_IMAGES = 4
_ROUNDS = 4

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExecutionPath:
    """One way to run a network."""

    backend: str
    precision: str
    uses_graphs: bool = False

    def __str__(self) -> str:
        return f"{self.backend} in {self.precision}" + " with CUDA graphs" * self.uses_graphs


@dataclass(frozen=True)
class ConstantChoice:
    """Whether busy mixes get constant weights, and how those measured at start."""

    graph: ConstantGraph | None = None
    trial: float | str | None = None
    """How many times as fast as the path they ran, or why they were dropped. None if not tried."""


@dataclass(frozen=True)
class BackendChoice:
    """The path that a model runs on, and how it and the others measured at start."""

    path: ExecutionPath
    runner: Runner
    costs: CostModel
    batch_size: int
    trials: Mapping[ExecutionPath, float | str]
    """Each path's seconds for an image, or why it was dropped."""
    why_always_merged: str | None
    constant: ConstantChoice = ConstantChoice()


@torch.no_grad()
def choose_backend(
    model: ModelInfo, network: Network, settings: Settings, lanes: Lanes, probe: NumericalCheck
) -> BackendChoice:
    """The quickest of the floating-point paths that the settings allow, and that agree."""
    if on_cpu := network.device.type == "cpu":
        cpu.keep_freed_memory()
    most = settings.max_batch_size
    sizes, many = ([], min(3, most)) if on_cpu else (warmed_sizes(most), most)
    with cpu.using_threads(lanes.threads_each):
        runners, failures = _working_runners(network, settings, probe, sizes)
        pixels = probe.batch(min(many, 2) if on_cpu else many)
        passes = [partial(r.merged, pixels, r.network.base) for r in runners.values()]
        times = dict(zip(runners, best_seconds(passes), strict=True)) if len(passes) > 1 else {}
        best, path = math.inf, next(iter(runners))
        for other, seconds in times.items():
            if seconds * MARGIN < best:
                best, path = seconds, other
        runner, batch_size = runners[path], most
        why_always_merged = _why_not_per_row(runner, probe, many)
        costs = _costs(model, runner, probe, many, sizes, not why_always_merged)
        constant, onnx = ConstantChoice(), runners.get(ExecutionPath("onnx", "float32"))
        # Beside half precision, they would move an image's score as its mix became busy.
        is_open = on_cpu and path.precision == "float32" and is_convolutional(network)
        if is_open and isinstance(onnx, OnnxRunner):
            constant = _try_constant_weights(onnx.merged_graph, runner, probe, pixels, settings)
    if on_cpu:
        fitting = int(_LONGEST_CPU_BATCH_SECONDS / costs.merged.per_image)
        batch_size = min(max(fitting, _FEWEST_IMAGES), batch_size)
    times = times or {path: costs.merged.of(len(pixels))}
    trials = {own: seconds / len(pixels) for own, seconds in times.items()} | failures
    return BackendChoice(path, runner, costs, batch_size, trials, why_always_merged, constant)


def _working_runners(
    network: Network, settings: Settings, probe: NumericalCheck, sizes: list[int]
) -> tuple[dict[ExecutionPath, Runner], dict[ExecutionPath, str]]:
    """The paths that agree with float32, and the causes of the others' failures."""
    runners: dict[ExecutionPath, Runner] = {}
    failures, failure = {}, ""
    for path in _candidates(network, settings):
        if ExecutionPath(path.backend, path.precision, uses_graphs=True) in runners:
            continue
        try:
            runner = _build(path, network, torch.get_num_threads(), sizes)
            probe.check_merged(runner)
            runners[path] = runner
        except BrokenCapture:
            raise
        except Exception as error:  # Exporters and graphs fail in many ways on an unusual network.
            failures[path] = cause_of(error)
            _log.warning("%s", failure := f"{path} is not used: {failures[path]}")
    if not runners:
        raise InvalidInput(f"{failure} Try another --backend or --precision.")
    return runners, failures


def _why_not_per_row(runner: Runner, probe: NumericalCheck, many: int) -> str | None:
    try:
        probe.check_per_row(runner, min(many, len(probe.pixels)))
    except BrokenCapture:
        raise
    except Exception as error:  # Such as a layer whose input has no row for each image.
        _log.warning("Mixes will always be merged, and so run apart: %s", cause := cause_of(error))
        return cause
    return None


def _try_constant_weights(
    merged_graph: bytes, usual: Runner, probe: NumericalCheck, pixels: Tensor, settings: Settings
) -> ConstantChoice:
    base = usual.network.base
    try:
        if settings.cache_bytes < (least := least_bytes_for_constants(usual.network)):
            raise ValueError(f"they need --cache-bytes of at least {least}.")
        graph = ConstantGraph(merged_graph, torch.get_num_threads())
        probe.check_constant(usual.network, graph)
        passes = [partial(graph.filled(base).run, pixels), partial(usual.merged, pixels, base)]
        own, other = best_seconds(passes)
    except Exception as error:  # As for any other path.
        _log.warning("Constant weights are not used: %s", cause := cause_of(error))
        return ConstantChoice(trial=cause)
    return ConstantChoice(graph if own * MARGIN < other else None, other / own)


def cause_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def is_tiny_network(network: Network) -> bool:
    return sum(p.numel() for p in network.parameters()) < _TINY_PARAMETERS


def _candidates(network: Network, settings: Settings) -> Iterator[ExecutionPath]:
    device, backend, precision = network.device, settings.backend, settings.precision
    on_cuda = device.type == "cuda"
    if precision == "int8":  # Floating point then only makes tables, which is worth no export.
        backend, precision = "torch", "auto"
    if precision == "float16" and not on_cuda:
        raise InvalidInput("--precision float16 is for CUDA. On a CPU, use bfloat16 or float32.")
    if precision == "bfloat16" and backend == "onnx":
        raise InvalidInput("ONNX Runtime has no bfloat16 here. Use --backend torch.")
    problem = why_unusable(device)
    if problem and (backend == "onnx" or (backend == "auto" and len(installed_wheels()) > 1)):
        raise InvalidInput(problem)
    is_tiny = is_tiny_network(network)
    is_onnx_wanted = backend == "onnx" or (backend == "auto" and not is_tiny)
    if problem and is_onnx_wanted and installed_wheels():
        _log.warning("onnx is not used: %s", problem)
    half = ["float16"] if on_cuda else ["bfloat16"] if cpu.has_bfloat16() else []
    for own in [precision] if precision != "auto" else ["float32", *([] if is_tiny else half)]:
        if backend != "onnx":
            if on_cuda and settings.cuda_graphs:
                yield ExecutionPath("torch", own, uses_graphs=True)
            yield ExecutionPath("torch", own)
        if is_onnx_wanted and not problem and own != "bfloat16":
            yield ExecutionPath("onnx", own)


def _build(path: ExecutionPath, network: Network, threads: int, sizes: list[int]) -> Runner:
    dtype = getattr(torch, path.precision)
    if path.backend == "onnx":
        return OnnxRunner(FastNetwork(network, dtype, torch.contiguous_format), threads, sizes)
    fast = FastNetwork(network, dtype, torch.channels_last)
    return GraphRunner(fast, sizes, cuda_recorder()) if path.uses_graphs else EagerRunner(fast)


def typical_mix(model: ModelInfo, probe: NumericalCheck) -> Mix:
    """A mix on the bare backbone that costs what the model's own do."""
    own = Mix.of(model.digest, model.adapters, coefficients(0.5)) if model.adapters else None
    return (own or probe.mixes[0]).with_task_delta(model.task_delta)


def _costs(
    model: ModelInfo,
    runner: Runner,
    probe: NumericalCheck,
    many: int,
    sizes: list[int],
    has_per_row: bool,
) -> CostModel:
    """Times both kinds of pass. It also warms every batch size, so that no request pays for it."""
    own = typical_mix(model, probe)
    bank = AdapterBankCache(runner.network).covering([own])

    def merged(pixels: Tensor) -> Outputs:
        return runner.merged(pixels, runner.network.base)

    def per_row(pixels: Tensor) -> Outputs:
        rows = torch.from_numpy(bank.coefficients([own] * len(pixels))).to(pixels.device)
        return runner.per_row(pixels, bank, rows)

    runs = [merged, per_row] if has_per_row else [merged]
    for run, size in product(runs, sizes):
        run(probe.batch(size))
    times = best_seconds([partial(run, probe.batch(n)) for run in runs for n in (1, many)])
    plain = PassCost.between(times[0], times[1], many)
    if not has_per_row:
        return CostModel(plain, None)
    # From the ratio of the sums, which a noisy clock moves far less than it moves a slope.
    extra = max(sum(times[2:]) / sum(times[:2]), 1.02)
    return CostModel(plain, PassCost(extra * plain.fixed, extra * plain.per_image))


def best_seconds(passes: Sequence[Callable[[], Outputs]]) -> list[float]:
    """Each pass's best time. They take turns, so that a busy moment hits them all."""
    best = [math.inf] * len(passes)
    for _, (number, run) in product(range(_ROUNDS), enumerate(passes)):
        begun = time.perf_counter()
        run()[0].cpu()
        best[number] = min(best[number], time.perf_counter() - begun)
    return best
