"""What 500 images give: the share accepted, the honesty of an estimate, and the adapters' gain.

    python -m benchmarks.few_images DATA WORK [--release CHECKOUT] [--parts accepted ...]

DATA holds steel/CLASS/ and pacs/STYLE/CLASS/. WORK keeps the models and the results, so a stopped
run resumes.
"""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from benchmarks.few_images import measures
from benchmarks.few_images.tasks import SETS, Task
from benchmarks.markdown import header, row

SEEDS = range(3)
Figures = dict[str, dict[str, float]]
"""By row, then by column."""


def saved(task: Task, measure: Callable[..., Figures], *arguments: object) -> Figures:
    if not (file := task.folder / f"{measure.__name__}.json").exists():
        file.write_text(json.dumps(measure(task, *arguments)))
    return json.loads(file.read_text())


def print_means(results: Iterable[tuple[str, list[Figures]]], *, worst: str | None = None) -> None:
    for number, (name, runs) in enumerate(results):
        columns = list(next(iter(runs[0].values())))
        if not number:
            print(header("Set", "Model", *columns, *[f"{worst}, at worst"] * bool(worst)))
        for title in runs[0]:
            values = {c: [100 * run[title][c] for run in runs] for c in columns}
            cells = [f"{np.mean(own):.1f} ± {np.std(own, ddof=1):.1f}" for own in values.values()]
            cells += [f"{max(values[worst]):.1f}"] if worst else []
            print(row(name, title, *cells), flush=True)


def main() -> None:
    parts = ("accepted", "estimate", "damage")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--release", type=Path, help="A checkout of the release to compare with.")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()

    def tasks(name: str, seeds: Iterable[int] = SEEDS) -> list[Task]:
        return [Task(name, seed, options.data, options.work) for seed in seeds]

    def each_class(name: str) -> list[Task]:
        return tasks(name, range(len(tasks(name)[0].classes)))

    def accepted(task: Task) -> Figures:
        before = saved(task, measures.released, options.release) if options.release else {}
        return before | saved(task, measures.accepted)

    if "accepted" in options.parts:
        print_means((name, list(map(accepted, tasks(name)))) for name in ("cartoon", "sketch"))
    if "damage" in options.parts:
        names = ("steel", "cartoon")
        print_means((n, [saved(task, measures.damage) for task in tasks(n)]) for n in names)
    if "estimate" in options.parts:
        quick = [(n, [saved(t, measures.quick_estimate) for t in each_class(n)]) for n in SETS]
        names = ("steel", "cartoon", "sketch")
        full = [(n, [saved(t, measures.full_estimate) for t in tasks(n)]) for n in names]
        print_means(quick + full, worst="Wrong")


if __name__ == "__main__":
    main()
