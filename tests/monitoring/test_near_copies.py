from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support import pictures
from trustlora.engine.inputs import thumbnails
from trustlora.monitoring import near_copies
from trustlora.monitoring.near_copies import RecentPictures

SIZE = 112


def identities(images, recent=None):
    views = np.stack([np.asarray(image) for image in images])
    small = thumbnails(torch.from_numpy(views)).numpy()
    return (recent or RecentPictures()).identify(list(range(len(views))), small, views.shape[1])


def texture(random, size):
    """A grey surface with faint marks, as steel has."""
    marks = random.normal(128, 12, (size // 8, size // 8)).astype(np.uint8)
    return Image.fromarray(marks).resize((size, size), Image.Resampling.BICUBIC).convert("RGB")


def test_a_thumbnail_is_pillows_box_average():
    picture = pictures.noise(SIZE, SIZE)
    (ours,) = thumbnails(torch.tensor(np.asarray(picture))[None]).numpy()
    assert np.abs(ours - np.asarray(picture.reduce(SIZE // 8), int)).max() <= 1


@given(st.integers(0, 10**6), st.sampled_from([16, 32, 112]), st.floats(0, 5), st.floats(0, 1))
def test_frames_of_one_scene_are_hardly_more_than_one_picture(seed, size, spread, flicker):
    random, scene = np.random.default_rng(seed), pictures.noise(size, size, seed)
    lit = (pictures.tinted(scene, random.uniform(-flicker, flicker)) for _ in range(40))
    assert len(set(identities([pictures.another_frame(own, random, spread) for own in lit]))) <= 2


@pytest.mark.parametrize("side", [SIZE, 40])
def test_different_parts_under_a_fixed_camera_stay_apart(side):
    random, frames = np.random.default_rng(0), []
    for _ in range(300):
        frames.append(pictures.noise(SIZE, SIZE))
        frames[-1].paste(texture(random, side), ((SIZE - side) // 2,) * 2)
    assert len(set(identities([pictures.another_frame(own, random) for own in frames]))) == 300


def test_a_small_defect_or_another_colour_is_another_picture():
    good, scratched = (Image.new("RGB", (SIZE, SIZE), (120, 120, 120)) for _ in range(2))
    scratched.paste((40, 40, 40), (30, 30, 42, 31))
    tinted = pictures.tinted(good, (6, -3, -3))
    assert identities([good, scratched, tinted, good, scratched]) == [0, 1, 2, 0, 1]


def test_a_scene_that_keeps_coming_is_remembered_and_only_a_stuck_one_is_reported():
    random, recent = np.random.default_rng(0), RecentPictures()
    scene = pictures.noise(16, 16)
    mixed = [pictures.known("red", random) if number % 100 else scene for number in range(1501)]
    assert identities(mixed, recent)[::100] == [0] * 16
    assert not recent.is_stuck
    identities([scene] * 80, recent)
    assert recent.is_stuck
    identities(mixed[1:31], recent)
    assert not recent.is_stuck


@given(st.integers(0, 10**6), st.sampled_from([16, 224]))
def test_the_sketch_rules_out_no_near_copy(seed, view_size):
    """The differences are in whole quarters, where a sketch comes closest to their variance."""
    random = np.random.default_rng(seed)
    scene = random.choice([20, 235], (2, 2, 3)).repeat(4, 0).repeat(4, 1)
    reach = 7 if view_size == 16 else 1
    changes = random.integers(-reach, reach + 1, (60, 2, 2, 3)).repeat(4, 1).repeat(4, 2)
    frames, names = (scene + changes).astype(np.uint8), list(range(60))
    found = RecentPictures().identify(names, frames, view_size)
    with mock.patch.object(near_copies, "_ROUNDING", 1e9):  # Every picture is then a candidate.
        assert found == RecentPictures().identify(names, frames, view_size)


@given(st.integers(0, 10**6), st.integers(2, 70))
def test_images_that_come_together_are_identified_as_if_each_came_alone(seed, together):
    random = np.random.default_rng(seed)
    scenes = random.integers(20, 235, (60, 8, 8, 3))
    frames = scenes[random.integers(60, size=210)] + random.integers(-4, 5, (210, 8, 8, 3))
    frames, names = frames.astype(np.uint8), list(range(210))

    def identified(step):
        recent, parts = RecentPictures(), (slice(n, n + step) for n in range(0, 210, step))
        return [own for part in parts for own in recent.identify(names[part], frames[part], 18)]

    with mock.patch.object(near_copies, "_CAPACITY", 40):  # So that pictures are forgotten too.
        assert identified(together) == identified(1) != names
