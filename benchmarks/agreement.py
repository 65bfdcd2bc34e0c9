"""Whether each fast path decides as float32 eager with Pillow does, on the starter's test images.

    python -m benchmarks.agreement DATA WORK

DATA and WORK are as for `benchmarks.monitoring`. It uses CUDA where there is one.
"""

import argparse
import asyncio
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.markdown import header, row
from benchmarks.monitoring.pools import DEFAULT, Pools
from benchmarks.saved import saved
from trustlora.app import build_service
from trustlora.calibration.tables import run_in_batches
from trustlora.engine.cost_model import CostModel, PassCost
from trustlora.engine.reference import ReferenceRunner
from trustlora.images.decode import decode
from trustlora.registry.startup import StandIn
from trustlora.settings import Settings
from trustlora.store.copies import scratch_copy
from trustlora.tenants.plan import Plan, Planner

JPEG_SIZE = (331, 300)
HALF = "float16" if torch.cuda.is_available() else "bfloat16"
PATHS = [
    ("torch", HALF, True),
    ("torch", HALF, False),
    ("torch", "float32", False),
    ("onnx", "float32", True),
    ("onnx", "float32", False),
]
PATHS += [("onnx", HALF, True)] * torch.cuda.is_available()
"""Back end, precision, and whether it runs merged."""


def encoded(view: np.ndarray, *, as_jpeg: bool) -> bytes:
    """The test images are too small for a decoder to reduce, so the JPEGs are enlarged copies."""
    picture, file = Image.fromarray(view), io.BytesIO()
    if as_jpeg:
        picture.resize(JPEG_SIZE, Image.Resampling.LANCZOS).save(file, "JPEG", quality=90)
    else:
        picture.save(file, "PNG")
    return file.getvalue()


def traffic(pools: Pools, count: int, *, as_jpeg: bool) -> tuple[list[bytes], np.ndarray]:
    pairs = [p for name, share in DEFAULT.items() for p in pools.images(name, round(share * count))]
    return [encoded(view, as_jpeg=as_jpeg) for view, _ in pairs], np.array([p[1] for p in pairs])


def answers(
    pools: Pools, plan: Plan, files: list[bytes], is_merged: bool, settings: Settings
) -> list:
    """Labels and scores, by the path that requests take."""
    with scratch_copy(None) as database, build_service(settings, database, StandIn()) as service:
        executor, found = service.runtime.engine.executor, []
        costs = CostModel(PassCost(1, 1), None if is_merged else PassCost(0, 0))
        executor.choice = replace(executor.choice, costs=costs)
        executor.cache.merge_now(executor.network, plan.mix.with_task_delta(pools.model.task_delta))
        for start in range(0, len(files), 64):
            work = service.pipeline.classify(service.runtime, "t", plan, files[start : start + 64])
            found.append(asyncio.run(work).decisions)
    return [np.concatenate([getattr(own, name) for own in found]) for name in ("labels", "scores")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--images", type=int, default=5000, help="At most 5,000.")
    parser.add_argument("--jpegs", type=int, default=5000, help="The same, for the decoders.")
    options = parser.parse_args()
    pools, work = Pools(options.data, options.work), options.work / f"agreement-{options.images}"
    planner, steps = Planner(pools.model), pools.model.manifest.preprocessing
    plan = planner.plan(planner.defaults, pools.model.adapters)
    exact = ReferenceRunner(pools.model.network)

    def decided(files: list[bytes]) -> list[np.ndarray]:
        exact_views = (steps.view(decode(file)) for file in files)
        logits, features = run_in_batches(
            lambda batch: exact.run(plan.mix, steps.batch(batch)), exact_views, 16
        )
        return [logits.argmax(axis=1), plan.decider.table.scorer("fused", logits, features)[0]]

    def compare(title: str, ours: list, reference: list, labels: np.ndarray) -> None:
        accepts, should = (scores >= plan.threshold for _, scores in (ours, reference))
        same = (accepts == should) & (~should | (ours[0] == reference[0]))
        risks = (
            f"{np.mean((own != labels)[a]):.2%}"
            for own, a in ((ours[0], accepts), (reference[0], should))
        )
        gap = np.abs(ours[1] - reference[1]).mean()
        print(row(title, f"{len(same):,}", f"{same.mean():.2%}", f"{gap:.3f}", *risks), flush=True)

    print(header("Path", "Images", "Same decision", "Mean score gap", "Risk", "The reference's"))
    files, truth = traffic(pools, options.images, as_jpeg=False)
    reference = saved(work / "reference.npz", decided, files)
    for backend, precision, is_merged in PATHS:
        title = f"{backend}, {precision}, {'merged' if is_merged else 'unmerged'}"
        settings = Settings(backend=backend, precision=precision)
        rows = slice(None, None, 1 if is_merged else 4)
        ours = saved(work / f"{title}.npz", answers, pools, plan, files[rows], is_merged, settings)
        compare(title, ours, [column[rows] for column in reference], truth[rows])

    jpegs, truth = traffic(pools, options.jpegs, as_jpeg=True)
    work = options.work / f"agreement-jpegs-{options.jpegs}"
    reference = saved(work / "jpeg.npz", decided, jpegs)
    for decoder in ("reduced", "device"):
        settings = Settings(backend="torch", precision="float32", decoder=decoder)
        ours = saved(work / f"{decoder}.npz", answers, pools, plan, jpegs, True, settings)
        compare(f"torch, float32, `{decoder}` JPEGs", ours, reference, truth)


if __name__ == "__main__":
    main()
