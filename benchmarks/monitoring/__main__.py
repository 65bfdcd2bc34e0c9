"""Measures the drift alarm, the accuracy estimate, the alarm from labels and recalibration.

    python -m benchmarks.monitoring DATA WORK

DATA holds cifar10/test/CLASS/ and outliers32/test/. WORK keeps the starter's outputs.
"""

import argparse
from itertools import chain
from pathlib import Path

from benchmarks.monitoring import simulated, starter
from benchmarks.monitoring.pools import Pools


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    options = parser.parse_args()

    pools = Pools(options.data, options.work)
    default = starter.Starter(pools)
    real = starter.drift(pools, default), starter.accuracy(default), starter.recalibration(default)
    for line in chain(simulated.report(), *real):
        print(line, flush=True)


if __name__ == "__main__":
    main()
