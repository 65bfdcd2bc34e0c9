"""The quality benchmark's TRUST part: a search of its settings, then a test of the chosen ones.

    python -m benchmarks.quality.trust DATA WORK

DATA and WORK are as for `benchmarks.quality`, whose base models it trains or reuses.
"""

import argparse
from itertools import product
from pathlib import Path

from benchmarks.quality.trust import comparison
from benchmarks.quality.trust.search import search
from benchmarks.quality.trust.subjects import resnet, starter
from trustlora.decision.trust import TrustSettings

SHORT = [TrustSettings(t, 0.001, rate, 10) for t, rate in product((1, 5), (0.001, 0.01))]
SHORT += [TrustSettings(1, penalty, 0.001, 10) for penalty in (0.0001, 0.003)]
LONG = [TrustSettings(t, 0.001, 0.001, 100) for t in (1, 5)]
"""Too slow for the starter on a CPU."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    options = parser.parse_args()

    plans = [(starter(options.data, options.work), SHORT, 192, 480)]
    for seed in range(3):
        candidates = [] if seed else SHORT + LONG
        plans.append((resnet(options.data, options.work, seed), candidates, 384, 960))
    results = []
    for subject, candidates, searched, tested in plans:
        calibration = subject.sample("calibration", searched)
        if candidates:
            print(*search(subject, calibration, candidates), sep="\n", flush=True)
        results.append(comparison.compare(subject, calibration, subject.sample("test", tested)))
    print(comparison.HEADER, *results, sep="\n")


if __name__ == "__main__":
    main()
