"""Data sets in zips: their names, their limits, and what is left on disk."""

import io
import shutil
import stat
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from itertools import count

import pytest
from hypothesis import given, settings

from tests.support.fuzzing import altered_bytes
from tests.support.layouts import labels_of, read, write_zip
from trustlora.datasets import zipped
from trustlora.datasets.listing import list_labelled, list_unlabelled
from trustlora.errors import InvalidInput, TooLarge

FILES = {"cat/1.jpg": "1", "ship/2.jpg": "2"}
LINK = zipfile.ZipInfo("cat/link.jpg")
LINK.external_attr = (stat.S_IFLNK | 0o777) << 16


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_names_with_no_mark_of_their_encoding(tmp_path, encoding):
    name = "café".encode(encoding)
    stand_in = "x" * len(name)
    file = write_zip(tmp_path / "a.zip", {f"{stand_in}\\1.jpg": "", "tea\\2.jpg": ""})
    file.write_bytes(file.read_bytes().replace(stand_in.encode(), name))
    assert labels_of(file) == ["café", "tea"]


def test_a_zip_named_twice_gives_the_same_paths(tmp_path):
    file = write_zip(tmp_path / "a.zip", FILES)
    assert [e.path for e in list_labelled(file, print)] == [e.path for e in list_unlabelled(file)]


def test_messages_name_the_zip_and_not_the_temporary_folder(tmp_path):
    file = write_zip(tmp_path / "a.zip", FILES | {"no_label/3.jpg": ""})
    assert f"Skipped {file}/no_label" in read(file)[1]
    with pytest.raises(InvalidInput, match=f"{tmp_path}/b.zip has no images. Unpack inner.zip"):
        read(write_zip(tmp_path / "b.zip", {"inner.zip": file.read_bytes()}))


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"../3.jpg": ""}, "leaves the folder"),
        ({"/tmp/3.jpg": ""}, "leaves the folder"),
        ({LINK: "elsewhere"}, "is a link"),
        ({"a/" * 40 + "3.jpg": ""}, "over 32 folders deep"),
        ({"cat/1.jpg/3.jpg": ""}, "cannot be unpacked"),
    ],
)
def test_an_unsafe_zip_is_refused_and_leaves_no_file(tmp_path, temporary, more, words):
    with pytest.raises(InvalidInput, match=words):
        read(write_zip(tmp_path / "a.zip", FILES | more))
    assert not any(path.is_file() for path in temporary.rglob("*"))


def test_a_zip_that_unpacks_to_too_much_is_refused_unopened(tmp_path, temporary, monkeypatch):
    with pytest.raises(TooLarge, match="over 50 times its own size"):
        read(write_zip(tmp_path / "a.zip", FILES | {"cat/zeros.bmp": bytes(65 << 20)}))
    usage = shutil.disk_usage(tmp_path)._replace(free=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(TooLarge, match="only 1 free"):
        read(write_zip(tmp_path / "b.zip", FILES))
    monkeypatch.setattr(zipped, "MOST_FILES", 1)
    with pytest.raises(TooLarge, match="over 1 files"):
        read(tmp_path / "b.zip")
    assert not any(path.is_file() for path in temporary.rglob("*"))


def test_the_unpacked_files_end_with_the_process(tmp_path, temporary):
    program = (
        "import sys, tempfile, pathlib; from trustlora.datasets.zipped import unpacked; "
        "tempfile.tempdir = sys.argv[2]; print(*unpacked(pathlib.Path(sys.argv[1])).rglob('*.jpg'))"
    )
    arguments = [sys.executable, "-c", program, write_zip(tmp_path / "a.zip", FILES), temporary]
    assert str(temporary) in subprocess.check_output(arguments, text=True)
    assert not any(temporary.iterdir())


def test_any_damage_to_a_zip_is_read_or_refused(tmp_path):
    files = {zipfile.ZipInfo(name): content for name, content in FILES.items()}
    numbers = count()

    @settings(max_examples=120)
    @given(altered_bytes(write_zip(io.BytesIO(), files).getvalue(), [b"PK\1\2", b"../", b"\x08"]))
    def check(content):
        (file := tmp_path / f"{next(numbers)}.zip").write_bytes(content)
        with suppress(InvalidInput, TooLarge):
            assert {content for content, _, _ in read(file)[0]} <= {"1", "2", ""}

    check()
