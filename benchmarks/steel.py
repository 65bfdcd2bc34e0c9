"""A team's own folder with no outliers: fits, serves, and meets a class that no step saw.

    python -m benchmarks.steel DATA WORK [--leave-out CLASS ...]

DATA holds steel/CLASS/, the NEU surface defect database. Every fifth image of each class is kept
for testing. WORK keeps the models, so a stopped run resumes.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.commands import link, predict, run, serving
from trustlora.datasets.folders import find_classes

HEADLINE = "scratches"
# The same weights and the same table at α = 0.5, without most of the work for other tables.
FEWER_TABLES = ("--alpha-step", 1, "--table-share", 0.05)


def measure(classes: dict[str, list[Path]], left_out: str, work: Path) -> dict[str, object]:
    known = [paths for label, paths in classes.items() if label != left_out]
    kept = [path for paths in known for path in paths[4::5]]
    link(work / "data", {path for paths in known for path in paths}.difference(kept))
    link(work / "kept", kept)
    if not (work / "model/model.json").exists():
        options = () if left_out == HEADLINE else FEWER_TABLES
        cost = run("fit", work / "data", "--out", work / "model", *options)
        (work / "seconds").write_text(f"{cost.seconds:.0f}")

    # Settings were chosen on the other four fifths of every class but the headline one.
    strangers = classes[left_out] if left_out == HEADLINE else classes[left_out][4::5]
    with serving(work / "model") as client:
        answers, unknown = (
            predict(client, [path.read_bytes() for path in paths]) for paths in (kept, strangers)
        )
    right = np.array([a["label"] == p.parent.name for a, p in zip(answers, kept, strict=True)])
    threshold = np.sort([answer["score"] for answer in answers])[len(answers) // 10]
    return {
        "left_out": left_out,
        "fit_seconds": int((work / "seconds").read_text()),
        "accuracy": right.mean(),
        "unknown_images": len(unknown),
        "rejected_at_90": np.mean([answer["score"] < threshold for answer in unknown]),
        "default_accepts_known": np.mean([answer["decision"] == "accept" for answer in answers]),
        "default_accepts_unknown": np.mean([answer["decision"] == "accept" for answer in unknown]),
    }


def report_default_policy(data: Path, work: Path) -> None:
    images = ("--data", work / "kept", "--unknown", data / "steel" / HEADLINE)
    run("evaluate", work / "model", *images, "--alpha", 0.5, "--html", work / "report.html")


def time_quick_fit(work: Path) -> None:
    cost = run("fit", work / "data", "--out", work / "quick", "--quick", "--overwrite")
    print(f"`fit --quick` took {cost.seconds:.0f} s.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--leave-out", nargs="+", help="Default: each class in turn")
    options = parser.parse_args()
    classes = find_classes(options.data / "steel")
    rows = []
    for left_out in options.leave_out or classes:
        saved = options.work / left_out / "result.json"
        if not saved.exists():
            saved.write_text(json.dumps(measure(classes, left_out, saved.parent)))
        rows.append(json.loads(saved.read_text()))
        print(rows[-1], flush=True)
        if left_out == HEADLINE:
            time_quick_fit(saved.parent)
            report_default_policy(options.data, saved.parent)
    print(f"Mean rejected: {np.mean([row['rejected_at_90'] for row in rows]):.1%}")


if __name__ == "__main__":
    main()
