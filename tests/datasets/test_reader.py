import contextlib

import numpy as np
import pytest
from PIL import Image
from rich.progress import Progress

from tests.support.pictures import noise
from trustlora.datasets.duplicates import fingerprint, near_copies, thumbnail
from trustlora.datasets.entries import Entry
from trustlora.datasets.reader import Reader
from trustlora.datasets.synthetic import synthesise_outliers
from trustlora.datasets.views import ViewFile
from trustlora.images.preprocess import Preprocessing

PREPROCESSING = Preprocessing(
    resize=64, view_size=64, input_size=64, interpolation="bicubic", mean=(0,) * 3, std=(1,) * 3
)


@pytest.fixture
def read(tmp_path):
    def run(*pictures):
        entries = []
        for name, image, label, group in pictures:
            image.save(tmp_path / name)
            entries.append(Entry(tmp_path / name, label, group))
        reader = Reader(PREPROCESSING, file, Progress(disable=True), run.notes.append)
        return reader.read({"images": entries}, {"a": 0, "b": 1})["images"]

    run.notes = []
    with contextlib.closing(ViewFile.temporary(64)) as file:
        yield run


def test_a_picture_saved_again_smaller_and_as_jpeg_joins_its_group(read):
    first, second = noise(200, 200, 1), noise(200, 200, 2)
    examples = read(
        ("1.png", first, "a", None),
        ("2.png", second, "a", None),
        ("again.jpg", first.resize((150, 150)), "a", None),
    )
    assert examples.groups[0] == examples.groups[2] != examples.groups[1]


def test_an_exact_copy_is_dropped_but_joins_the_two_groups_and_its_label_is_queried(read):
    examples = read(
        ("1.png", noise(64, 64, 1), "a", "x"),
        ("copy.bmp", noise(64, 64, 1), "b", "y"),
        ("2.png", noise(64, 64, 2), "b", "y"),
        ("3.png", noise(64, 64, 3), "other", "z"),
    )
    assert examples.labels.tolist() == [0, 1, -1]
    assert examples.groups[0] == examples.groups[1] != examples.groups[2]
    assert "with another label" in read.notes[0]


def test_a_numbered_group_is_recognised_as_an_earlier_release_stored_it(tmp_path):
    noise(64, 64).save(tmp_path / "1.png")
    with contextlib.closing(ViewFile.temporary(64)) as file:
        reader = Reader(PREPROCESSING, file, Progress(disable=True), print)
        (examples,) = reader.read({"": [Entry(tmp_path / "1.png", "a", "100")]}, {"a": 0}).values()
        stored = [np.array([fingerprint(np.frombuffer(n, np.uint8))]) for n in (b"100.0", b"10.0")]
        assert [len(reader.without(examples, own)) for own in stored] == [0, 1]


def test_a_fixed_cameras_many_look_alikes_are_not_copies():
    random, scene = np.random.default_rng(0), np.asarray(noise(64, 64))
    views = [random.normal(scene, 3).clip(0, 255).astype(np.uint8) for _ in range(30)]
    assert len(near_copies(np.stack([thumbnail(view) for view in views[:3]])))
    assert not len(near_copies(np.stack([thumbnail(view) for view in views])))


def test_the_fingerprint_that_model_folders_store_never_changes():
    # The first eight bytes of the SHA-256 of "abc", from FIPS 180.
    expected = int.from_bytes(bytes.fromhex("ba7816bf8f01cfea"), "little", signed=True)
    assert fingerprint(np.frombuffer(b"abc", np.uint8)) == expected


@pytest.mark.parametrize("labels", ["abab", "aaaa"])
def test_synthetic_outliers_are_new_seeded_and_keep_grey_grey(read, labels):
    grey = [noise(64, 64, seed).convert("L") for seed in range(4)]
    examples = read(*((f"{i}.png", grey[i], labels[i], None) for i in range(4)))
    first, again, other = (synthesise_outliers(examples, 12, seed) for seed in (0, 0, 1))
    prints = [list(map(fingerprint, part)) for part in (examples, first, again, other)]
    assert prints[1] == prints[2]
    assert len({*prints[0], *prints[1], *prints[3]}) == 4 + 12 + 12
    assert set(first.labels) == {-1}
    for view in first:
        assert (view == np.asarray(Image.fromarray(view).convert("L"))[:, :, None]).all()
