"""The loop, through the API alone: a new class arrives, is labelled, learned and promoted.

    python -m benchmarks.loop DATA WORK [--sets steel pacs] [--runs one three sparse]

DATA holds steel/CLASS/ and pacs/STYLE/CLASS/. The labels are the data sets' own. WORK keeps the
models and the results, so a stopped run resumes.
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.commands import link, run, serving
from benchmarks.markdown import header, row
from trustlora.client import Client, ServiceError
from trustlora.datasets.folders import find_images

MAX_RISK = 0.1
# Only the table at α = 0.5 is used, and it gets all the images whatever these say.
FEWER_TABLES = ("--alpha-step", 1, "--table-share", 0.05)
RUNS = {"one": (1, 0.5), "three": (3, 0.5), "sparse": (1, 0.05)}
"""The rounds that the traffic is divided into, and the audit rate."""


@dataclass(frozen=True)
class Task:
    folders: tuple[str, ...]
    new_class: str
    fitted: int
    sent: int


# Steel has 1,800 images in all, so it must spare some of both for the fresh ones.
TASKS = {
    "steel": Task(("steel",), "scratches", 450, 1100),
    "pacs": Task(("pacs/photo", "pacs/cartoon"), "elephant", 500, 1300),
}


def divide(task: Task, data: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """The images to fit on, to send, and to measure on. The last two have one distribution."""
    random = np.random.default_rng(0)
    paths = [path for folder in task.folders for path in find_images(data / folder)]
    paths = [paths[place] for place in random.permutation(len(paths))]
    fitted = [path for path in paths if path.parent.name != task.new_class][: task.fitted]
    rest = sorted(set(paths) - set(fitted))
    rest = [rest[place] for place in random.permutation(len(rest))]
    return fitted, rest[: task.sent], rest[task.sent :][:600]


def send(client: Client, paths: Sequence[Path]) -> tuple[list, str]:
    """The answers, and the standing of the last."""
    replies = [client.predict(*paths[start : start + 16]) for start in range(0, len(paths), 16)]
    return [answer for reply in replies for answer in reply.results], replies[-1].calibration


def on_fresh(client: Client, fresh: Sequence[Path], new_class: str) -> dict[str, object]:
    client.update_policy(keep_images="none")
    answers, standing = send(client, fresh)
    client.update_policy(keep_images="review")
    truths = np.array([path.parent.name for path in fresh])
    right = np.array([answer.label for answer in answers]) == truths
    accepted = np.array([answer.accepted for answer in answers])
    return {
        "standing": standing,
        "accepted": accepted.mean(),
        "wrong": (accepted & ~right).sum() / max(accepted.sum(), 1),
        "new_found": right[truths == new_class].mean(),
        "old_right": right[truths != new_class].mean(),
    }


def rounds(
    client: Client, task: Task, sent: list[Path], fresh: list[Path], count: int
) -> Iterator[dict[str, object]]:
    for part in np.array_split(np.array(sent), count):
        answers, _ = send(client, part.tolist())
        truths = {own.id: path.parent.name for own, path in zip(answers, part, strict=True)}
        groups = [[truths[id] for id in group.ids] for group in client.review_groups()[:3]]
        labels = {own.id: truths[own.id] for own in client.review_queue()}
        assert not client.feedback(labels, new_classes=True).refused
        begun = time.monotonic()
        job = client.job(client.improve(quick=True), wait=True)
        seconds, promoted = time.monotonic() - begun, True
        print(job.error, *job.notes, *(own.summary for own in job.certificates), sep="\n")
        try:
            client.promote("default", job.version)
        except ServiceError as error:
            print(error.message)
            promoted = False
        yield {
            "labels": len(labels),
            "groups": [[own.count(task.new_class), len(own)] for own in groups],
            "seconds": seconds,
            "promoted": promoted,
            **on_fresh(client, fresh, task.new_class),
        }


def measure(name: str, kind: str, data: Path, work: Path) -> list[dict[str, object]]:
    task, (count, audit_rate) = TASKS[name], RUNS[kind]
    fitted, sent, fresh = divide(task, data)
    if not (work / "model/model.json").exists():
        for number, folder in enumerate(task.folders):
            link(work / "styles" / str(number), [p for p in fitted if data / folder in p.parents])
        lines = (
            f"{path.relative_to(work)},{path.parent.name}" for path in find_images(work / "styles")
        )
        (work / "fitted.csv").write_text("\n".join(["path,label", *lines]))
        run(
            "fit",
            work / "fitted.csv",
            "--out",
            work / "model",
            "--max-risk",
            MAX_RISK,
            *FEWER_TABLES,
        )
    with serving(work / "model") as plain, Client(str(plain.base_url), timeout=600) as client:
        client.update_policy(audit_rate=audit_rate)
        # By another tenant, so that these images are no part of this one's traffic.
        with Client(str(plain.base_url), tenant="before", timeout=600) as other:
            other.create_tenant()
            before = on_fresh(other, fresh, task.new_class)
        plain.delete("/v1/tenants/before").raise_for_status()
        client.update_policy(keep_images="review")
        return [before, *rounds(client, task, sent, fresh, count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    lines = []
    for kind in options.runs:
        for name in options.sets:
            if not (saved := options.work / name / f"{kind}.json").exists():
                saved.write_text(json.dumps(measure(name, kind, options.data, saved.parent)))
            for number, own in enumerate(json.loads(saved.read_text())):
                groups = ", ".join(f"{new} of {size}" for new, size in own.get("groups", ()))
                shares = (f"{own[k]:.1%}" for k in ("accepted", "wrong", "new_found", "old_right"))
                refused = "" if own.get("promoted", True) else ", promotion refused"
                facts = own.get("labels", ""), groups, f"{own.get('seconds', 0):.0f}"
                lines.append(row(name, kind, number, *facts, own["standing"] + refused, *shares))
    print(
        header(
            *("Set", "Run", "Round", "Labels", "The new class in the first groups", "Seconds"),
            *("Standing", "Accepted", "Of those, wrong", "New class found", "Old classes right"),
        ),
        *lines,
        sep="\n",
    )


if __name__ == "__main__":
    main()
