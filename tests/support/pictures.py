"""Small generated pictures: noisy colour patches whose class is their hue."""

import io

import numpy as np
from PIL import Image

COLOURS = {"blue": (60, 60, 190), "green": (60, 190, 60), "red": (190, 60, 60)}
SIZE = 16


def known(label, random):
    """The colours overlap a little, so that some answers are wrong."""
    colour = random.normal(COLOURS[label], 38)
    return _picture(random.normal(colour, 12, (SIZE, SIZE, 3)))


def unknown(random):
    stripes = np.arange(SIZE) // random.integers(1, 5) % 2 * 160 + 45
    return _picture(random.normal(stripes[:, None, None], 12, (SIZE, SIZE, 3)))


def novel(random):
    """A class that the tests' model has never seen: yellow, in squares."""
    squares = (np.arange(SIZE)[:, None] // 4 + np.arange(SIZE) // 4) % 2 * 0.7 + 0.3
    colour = random.normal((220, 220, 40), 20)
    return _picture(random.normal(squares[..., None] * colour, 12))


def tinted(picture, shift):
    return _picture(np.asarray(picture) + np.array(shift))


def another_frame(picture, random, spread=3):
    """The same scene, with other sensor noise."""
    return _picture(random.normal(np.asarray(picture) + 0.5, spread))


def noise(width, height, seed=0):
    """Smooth enough to resemble a photo, and different under every flip and turn."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 11, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def samples(count, seed=1):
    random = np.random.default_rng(seed)
    return [encode(known(list(COLOURS)[i % 3], random)) for i in range(count)]


def write_dataset(root, per_class, unknowns, seed=0):
    random = np.random.default_rng(seed)
    folders = {f"data/{label}": (per_class, label) for label in COLOURS}
    folders |= {"outliers": (60, None), "unknown": (unknowns, None)}
    for name, (count, label) in folders.items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            picture = known(label, random) if label else unknown(random)
            picture.save(root / name / f"{number}.png")
    return root


def _picture(values):
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))
