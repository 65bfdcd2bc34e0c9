"""Time and peak memory of `fit`, on some images and on ten times as many.

    python -m benchmarks.scaling DATA [--images 300] [OPTION OF FIT ...]

DATA holds cifar10/train/CLASS/.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.commands import link, run
from trustlora.datasets.folders import find_classes

QUICK_BACKBONE = ("--backbone", "timm/resnet18.a1_in1k", "--image-size", 64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=300)
    options, for_fit = parser.parse_known_args()
    classes = find_classes(options.data / "cifar10/train").values()
    costs = []
    for images in (options.images, 10 * options.images):
        with tempfile.TemporaryDirectory() as folder:
            data, out = Path(folder, "data"), Path(folder, "model")
            link(data, [path for paths in classes for path in paths[: images // len(classes)]])
            costs.append(run("fit", data, "--out", out, *QUICK_BACKBONE, *for_fit))
        print(f"{images:,} images: {costs[-1].seconds:.0f} s, {costs[-1].peak_mib:,.0f} MiB")
    few, many = costs
    print(f"Time × {many.seconds / few.seconds:.1f}, memory × {many.peak_mib / few.peak_mib:.2f}")


if __name__ == "__main__":
    main()
