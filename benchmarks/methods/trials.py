"""Runs an experiment's trials side by side, and keeps each one's result."""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress

QUIET = Progress(disable=True)


def parser_for(description: str | None, seeds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument(
        "--jobs", type=int, default=1, help="Trials at once. One GPU takes several."
    )
    return parser


def run_trials(
    trial: Callable[..., dict], options: argparse.Namespace, name: str, keys: Sequence[tuple]
) -> dict[tuple, dict]:
    """`trial` gets the options, a folder of its own and a key's parts. A stopped run resumes."""
    folders = {key: options.work / name / "-".join(map(str, key)) for key in keys}
    missing = [key for key in keys if not (folders[key] / "result.json").exists()]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(_run, trial, options, folders[key], key) for key in missing]:
            future.result()
    return {key: json.loads((folders[key] / "result.json").read_text()) for key in keys}


def _run(trial: Callable[..., dict], options: argparse.Namespace, folder: Path, key: tuple) -> None:
    if options.jobs > 1:
        torch.set_num_threads(1)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "result.json").write_text(json.dumps(trial(options, folder, *key)))


def percent(shares: Iterable[float]) -> str:
    """The mean, and the standard deviation among seeds."""
    values = 100 * np.array(list(shares))
    return f"{values.mean():.1f}" + (f" ± {values.std(ddof=1):.1f}" if len(values) > 1 else "")
