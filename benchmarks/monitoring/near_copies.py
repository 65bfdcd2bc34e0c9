"""How many pictures the service counts among different parts, and among frames of one scene.

    python -m benchmarks.monitoring.near_copies STEEL

STEEL holds NEU-CLS's photos, which were all taken by one fixed camera. No network is run.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.markdown import header, row
from trustlora.engine.inputs import thumbnails
from trustlora.images.preprocess import Preprocessing
from trustlora.monitoring.near_copies import RecentPictures

SCENES = 6
FRAMES = 300
NOISES = (2, 5, 10, 20)
"""Standard deviations of a sensor's pixel, in levels of 255."""
SIZES = ((32, 112), (224, 224))
"""A view's side and the input's: the starter's, and the usual ones."""


def _pictures(images: list[Image.Image], view: int, side: int) -> int:
    sizes = {"resize": view, "view_size": view, "input_size": side}
    steps = Preprocessing(**sizes, interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1))
    inputs = (torch.from_numpy(steps.batch([steps.view(image)])) for image in images)
    small = torch.cat(list(map(thumbnails, inputs))).numpy()
    return len(set(RecentPictures().identify(list(range(len(images))), small, view)))


def _frames(scene: Image.Image, noise: float, random: np.random.Generator) -> list[Image.Image]:
    """A scene as a grey camera with that noise would send it, in JPEG."""
    frames, pixels = [], np.asarray(scene.convert("L"))
    for _ in range(FRAMES):
        frame = Image.fromarray(random.normal(pixels, noise).round().clip(0, 255).astype(np.uint8))
        frame.save(file := io.BytesIO(), "JPEG", quality=85)
        frames.append(Image.open(file).convert("RGB"))
    return frames


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steel", type=Path)
    parts = [Image.open(p).convert("RGB") for p in sorted(parser.parse_args().steel.rglob("*.jpg"))]
    random = np.random.default_rng(0)
    print(header("images", *(f"pictures at a view of {view}" for view, _ in SIZES)))
    print(row(f"{len(parts):,} different parts", *(_pictures(parts, *own) for own in SIZES)))
    for noise in NOISES:
        scenes = (_frames(scene, noise, random) for scene in parts[:: len(parts) // SCENES])
        most = np.max([[_pictures(frames, *own) for own in SIZES] for frames in scenes], axis=0)
        print(row(f"{FRAMES} frames with noise {noise}, the worst of {SCENES} scenes", *most))


if __name__ == "__main__":
    main()
