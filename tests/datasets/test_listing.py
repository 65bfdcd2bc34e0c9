import csv
import io
import unicodedata
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fuzzing import altered_bytes
from trustlora.datasets.listing import list_labelled, match_labels
from trustlora.errors import InvalidInput

FILES = {"café/a 1.jpg": "café", "café/b.jpg": "café", "dent/c,d.png": "dent", "dent/e.png": "dent"}
ROWS = [["path", "label"], *map(list, FILES.items())]


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def text_of(rows, separator=",", ending="\n"):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator=ending).writerows(rows)
    return file.getvalue()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("listing")
    touch(root, *FILES, ".DS_Store", "dent/._e.png", "dent/Thumbs.db", "dent/@eaDir/e.png")
    return root


def listed(root, content, notes=None):
    (root / "list.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return list_labelled(root / "list.csv", [].append if notes is None else notes.append)


@given(
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([["path", "label"], ["PATH", " Label "], ["File name", "Class"], None]),
    st.sampled_from([[], [["Defects, March"], []], [["sep=;"]]]),
    st.sampled_from([[], [[]], [["", ""]]]),
    st.permutations(ROWS[1:]),
)
def test_any_way_of_saving_it_reads_as_the_folders_do(
    root, separator, ending, encoding, header, title, gap, rows
):
    top = [*title, header] if header else []
    text = text_of([*top, rows[0], *gap, *rows[1:], *gap], separator, ending)
    assert listed(root, text.encode(encoding)) == list_labelled(root, print)


def test_paths_and_labels_typed_on_another_system_are_found(root):
    rows = [
        ROWS[0],
        ["CAFÉ\\A 1.JPG", "Café"],
        [unicodedata.normalize("NFD", "café/b.jpg"), "café"],
    ]
    notes = []
    entries = listed(root, text_of([*rows, *ROWS[3:], [".DS_Store", "dent"]]), notes)
    assert entries == list_labelled(root, print)
    assert notes == ["Read the label 'Café' as 'café'."]


def test_full_width_letters_are_the_same_label(root):
    wide = "".join(chr(ord(letter) + 0xFEE0) for letter in "dent")
    entries = listed(root, text_of([*ROWS[:4], ["dent/e.png", wide]]))
    assert entries == list_labelled(root, print)


def test_groups_splits_and_other_columns(root):
    text = "id,Group,label,path,split\n1,P1,dent,dent/e.png,Validation\n2,,café,café/b.jpg,train\n"
    assert [(e.group, e.split) for e in listed(root, text)] == [(None, "train"), ("p1", "val")]


def test_a_row_without_a_label_is_named_and_skipped(root):
    notes = []
    assert len(listed(root, "path,label\n\ndent/e.png,dent\ncafé/b.jpg,\n", notes)) == 1
    assert notes == [f"Skipped line 4 of {root / 'list.csv'}, with no label."]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header"),
        ("photo,kind,age\n1,2,3\n", "columns path and label"),
        ("path,label\n", "no labelled images"),
        ("path,label\ndent/c,d.png,dent\n", "line 2 has 3 cells"),
        ('path,label\ndent/e.png,"dent\ncafé/b.jpg,café\n', "line 2 runs on"),
        ("path,label\nelsewhere/e.png,dent\n", "relative to the file's"),
        ("path,label,split\ndent/e.png,dent,spare\n", "'spare'"),
        (
            "path,label,group,split\ndent/e.png,a,7,train\ncafé/b.jpg,b,7,test\n",
            "group '7' in both",
        ),
        (b"PK\x03\x04\x00\x00\x08\x00" * 9, "CSV|header"),
    ],
)
def test_a_file_that_cannot_be_read_one_way_is_refused(root, content, cause):
    with pytest.raises(InvalidInput, match=cause):
        listed(root, content)


def test_split_folders_in_any_case_share_their_classes(tmp_path):
    touch(tmp_path, "Train/cat/1.png", "Train/cat/2.png", "valid/Cat/3.png", "TEST/cat/4.png")
    touch(tmp_path, "extras/5.png")
    notes = []
    entries = list_labelled(tmp_path, notes.append)
    assert {e.label for e in entries} == {"cat"}
    assert sorted(e.split for e in entries) == ["test", "train", "train", "val"]
    assert "extras" in notes[0]


def test_labels_match_in_any_case_unless_the_case_tells_them_apart():
    assert match_labels(["CAT", "a", "A", "dog"], ["A", "a", "cat"]) == {"CAT": 2, "a": 1, "A": 0}


def test_symbols_in_utf_8_stay_symbols(root):
    entries = listed(root, 'path,label\ndent/e.png,✓\n"dent/c,d.png",✗\n')
    assert [entry.label for entry in entries] == ["✓", "✗"]


PIECES = [b'"', b"\r", b"\n", b";", b"\t", b",", b"\xff\xfe", b"sep=", b"/", b"x" * 140_000]


@settings(max_examples=500)
@given(
    altered_bytes(
        text_of([[*row, "a", "train"] for row in ROWS])
        .replace("a,train", "group,split", 1)
        .encode(),
        [*PIECES, b"y" * 300],
    )
)
def test_any_damage_to_the_file_is_read_or_refused(root, content):
    with suppress(InvalidInput):
        assert all(entry.label for entry in listed(root, content))
