"""Races the service against LitServe and FastAPI on real JPEGs, and against its own limit.

    python -m benchmarks.serving PHOTOS WORK [--plot FILE]

It needs the `bench` extra and Linux, and uses CUDA where there is one. WORK keeps each part's
results, so a stopped run resumes. Delete WORK/serving/*.json to measure again.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from benchmarks.serving import report
from benchmarks.serving.disturbance import disturbances
from benchmarks.serving.models import BACKBONES, model_folder
from benchmarks.serving.race import Pace, race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="*", default=[*BACKBONES, "starter"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    work, pace = options.work / "serving", Pace(options.rounds, options.seconds)
    files = [path.read_bytes() for path in sorted(options.photos.iterdir())]
    work.mkdir(parents=True, exist_ok=True)

    def kept(name: str, measure: Callable[..., dict], model: str, *arguments: object) -> dict:
        if not (path := work / f"{name}.json").exists():
            path.write_text(json.dumps(measure(model_folder(model, work), *arguments)))
        return json.loads(path.read_text())

    races = {model: kept(model, race, model, files, pace) for model in options.models}
    print(*report.tables(races), sep="\n", flush=True)
    print("\nOthers' latency:", kept("disturbances", disturbances, "starter", files, pace))
    if options.plot:
        report.plot(races, options.plot)


if __name__ == "__main__":
    main()
