"""Compares the base, each adapter, their merge and joint training, under every score.

    python -m benchmarks.quality DATA WORK [--backbone NAME --image-size N] [--plot FILE]

DATA holds cifar10/{train,test}/CLASS/ and outliers32/{auxiliary,calibration,test/near,test/far}/.
WORK keeps checkpoints and outputs, so a stopped run resumes. It uses CUDA where there is one.
TRUST is slow, so it has a command of its own: `python -m benchmarks.quality.trust`.
"""

import argparse
from pathlib import Path

from benchmarks.quality import tables
from benchmarks.quality.reference import load_reference
from benchmarks.quality.runs import MODELS, VARIANTS, Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--backbone", default="timm/resnet18.a1_in1k")
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()

    reference = load_reference(options.data)
    work = options.work / f"{Path(options.backbone).name}-{options.image_size}"
    for seed in range(options.seeds):
        run = Run(reference, options.backbone, options.image_size, seed, work)
        run.measure(MODELS if seed else (*MODELS, *VARIANTS))
    seeds = [work / f"seed-{seed}" for seed in range(options.seeds)]
    areas = tables.measure_areas(seeds)
    print(*tables.on_test_images(seeds, areas), *tables.on_calibration_images(seeds[0]), sep="\n")
    if options.plot:
        tables.plot(areas, options.plot)


if __name__ == "__main__":
    main()
