"""Puts the service through bad requests, kills, floods and replication, and reports what held.

    python -m benchmarks.operations PHOTOS WORK [--parts refusals kills overload decoding replicas]

It needs the `bench` extra and Linux. `replicas` needs --database-url, of an empty PostgreSQL
database. The service's log goes to stderr.
"""

import argparse
from pathlib import Path

from benchmarks.operations import decoding, kills, overload, refusals, replicas
from benchmarks.serving.models import model_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    names = ["refusals", "kills", "overload", "decoding", "replicas"]
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--flood-seconds", type=float, default=600)
    parser.add_argument("--database-url")
    options = parser.parse_args()
    if "replicas" in options.parts and not options.database_url:
        parser.error("The `replicas` part needs --database-url.")
    files = [path.read_bytes() for path in sorted(options.photos.iterdir())]
    starter, tiny = (model_folder(name, options.work / "serving") for name in ("starter", "tiny"))
    parts = {
        "refusals": refusals.measure(starter, files[0]),
        "kills": kills.measure(tiny, options.kills),
        "overload": overload.measure(starter, files, options.flood_seconds),
        "decoding": decoding.measure(starter, files, options.work / "decoding"),
        "replicas": replicas.measure(starter, options.database_url),
    }
    for name in options.parts:
        for line in parts[name]:
            print(line, flush=True)


if __name__ == "__main__":
    main()
