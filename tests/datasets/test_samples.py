import re

import numpy as np

from trustlora.datasets.folders import find_images
from trustlora.datasets.samples import CAT, a_cat, a_stranger, shipped_photo
from trustlora.images.plain_jpeg import as_plain_jpeg

FOLDER = shipped_photo(CAT).parent


def test_every_photo_is_credited_as_free_to_ship():
    credits = (FOLDER / "CREDITS.md").read_text(encoding="utf-8")
    free = re.findall(r"^\| `(.+?)` .*\| (?:CC0|Public domain) \|", credits, re.MULTILINE)
    assert sorted(free) == [path.name for path in find_images(FOLDER)]


def test_the_photos_stay_small():
    assert 0 < sum(path.stat().st_size for path in FOLDER.iterdir()) < 700_000


def test_the_rocket_is_a_jpeg_that_a_device_would_decode():
    assert as_plain_jpeg(shipped_photo("rocket.jpg").read_bytes(), 1_000_000)


def test_crops_are_square_and_no_smaller_than_the_starters_view():
    random = np.random.default_rng(0)
    crops = [draw(random) for draw in (a_cat, a_stranger) for _ in range(200)]
    assert all(crop.mode == "RGB" and crop.width == crop.height >= 32 for crop in crops)
