"""What `check --device` prints: each fast path's test against float32, and its time."""

import timeit

import torch

from trustlora.datasets.samples import shipped_photo
from trustlora.engine.autotune import MARGIN, BackendChoice
from trustlora.engine.device_jpeg import decode_jpegs
from trustlora.engine.inputs import least_subsampled_edge, why_not_on_device
from trustlora.engine.int8_choice import INT8_PATH
from trustlora.images.preprocess import Preprocessing
from trustlora.registry.runtime import ModelRuntime

_PHOTOS = 16


def describe_paths(runtime: ModelRuntime) -> list[str]:
    engine = runtime.load().result()
    executor, int8 = engine.executor, engine.backbone.int8
    choice, device = executor.choice, executor.network.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    lines = [f"Paths on {name}, each tested against float32:"]
    for path, found in choice.trials.items():
        outcome = f"dropped: {found}" if isinstance(found, str) else _agrees(found)
        lines.append(f"  {path}: {outcome}")
    if trial := choice.constant.trial:
        lines.append(f"  Constant weights for a busy mix: {_constant(trial, choice)}")
    if int8.trial:
        lines.append(f"  {INT8_PATH}: {_int8(int8.trial, choice)}")
    lines.append(f"  A batch of several mixes, and a hot swap: {_mixed_batch(choice)}")
    if device.type == "cuda" or runtime.decoder == "device":
        lines.append(f"  JPEGs on the device: {_jpegs(runtime.preprocessing, device)}")
    used = f"{choice.path}, {_why(choice)}"
    if choice.constant.graph:
        used += ", with constant weights in ONNX Runtime for busy mixes"
    if int8.use == "always":
        used = f"{INT8_PATH}, as asked"
    elif int8.use == "where_as_good":
        used = (
            f"{INT8_PATH} for each policy whose table in int8 is as good, otherwise {choice.path}"
        )
    return [*lines, f"Serving uses {used}, and the {runtime.decoder} decoder."]


def _int8(trial: tuple[float, float] | str, choice: BackendChoice) -> str:
    if isinstance(trial, str):
        return f"dropped: {trial}"
    own, other = trial
    return (
        f"runs, {1000 * own:.3g} ms an image against {1000 * other:.3g} for {choice.path}, the two "
        "timed in turns on a batch of their own. It is certified by tables of its own"
    )


def _constant(trial: float | str, choice: BackendChoice) -> str:
    if isinstance(trial, str):
        return f"dropped: {trial}"
    return f"agrees, {trial:.2f} times as fast as {choice.path}"


def _agrees(seconds: float) -> str:
    return f"agrees, {1000 * seconds:.3g} ms an image"


def _mixed_batch(choice: BackendChoice) -> str:
    if (cost := choice.costs.per_row) is None:
        return f"dropped, so each mix runs apart: {choice.why_always_merged}"
    return _agrees(cost.of(choice.batch_size) / choice.batch_size)


def _jpegs(steps: Preprocessing, device: torch.device) -> str:
    if problem := why_not_on_device(steps, device):
        return f"dropped: {problem}"
    files = [shipped_photo("rocket.jpg").read_bytes()] * _PHOTOS
    seconds = min(timeit.repeat(lambda: decode_jpegs(files, steps, device).cpu(), number=1))
    text = _agrees(seconds / _PHOTOS)
    if edge := least_subsampled_edge(steps, device):
        text += f". Those under {edge} px with subsampled colour differ, and are left to the CPU"
    return text


def _why(choice: BackendChoice) -> str:
    times = [found for found in choice.trials.values() if not isinstance(found, str)]
    if len(times) == 1:
        return "the only one"
    if choice.trials[choice.path] == min(times):
        return "the quickest"
    return f"since no later one is {MARGIN - 1:.0%} quicker"
