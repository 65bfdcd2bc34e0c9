"""Label files: their values, the search for their images, and damaged or oversized ones."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings

from tests.support.fuzzing import altered_bytes, altered_json
from tests.support.layouts import as_csv, labels_of, read, write
from trustlora.datasets import text
from trustlora.datasets.class_names import is_class_list
from trustlora.datasets.listing import list_labelled, match_labels
from trustlora.errors import InvalidInput

NAMES = [f"{number}.jpg" for number in range(1, 7)]


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, {name: name for name in NAMES})


def labelled(folder, *labels, **more):
    rows = zip(NAMES, labels, strict=False)
    return write(folder, {"l.csv": as_csv(["path", "label"], *rows), **more}) / "l.csv"


@pytest.mark.parametrize("mark", ["NA", "N/A", "nan", "<NA>", "NULL", "#N/A", "#DIV/0!", "#REF!"])
def test_a_missing_label_is_named_and_skipped(folder, mark):
    found, notes = read(labelled(folder, "cat", mark, "ship", mark))
    assert found == [("1.jpg", "cat", None), ("3.jpg", "ship", None)]
    assert notes == f"Skipped lines 3, 5 of {folder / 'l.csv'}, with {mark!r} for a label."
    assert mark in labels_of(folder / "l.csv", [mark])


@pytest.mark.parametrize(
    ("written", "classes"),
    [
        (["1", "1.0", "2.00", "2E+00", "3,0", "\uff13"], ["1", "2", "3"]),
        (["1", "2", "None", "-", "inf"], ["1", "2"]),
        (["dent", "None", "Na", "-", "+"], ["+", "-", "Na", "None", "dent"]),
        (["1.0", "1.5", "1.10", "1.1"], ["1.0", "1.1", "1.10", "1.5"]),
        (["cat", "Cat.", "cat", "misc."], ["cat", "misc."]),
        (["007", "7", "1E5", "-1"], ["-1", "007", "1E5", "7"]),
        (
            ['["a"]', "['b']", '{"choices": ["c"]}', "[0, 5)", '["a", "b"]'],
            ["[0, 5)", "a", "b", "c"],
        ),
    ],
)
def test_spellings_of_one_value_are_one_class_and_others_stay_apart(folder, written, classes):
    assert labels_of(labelled(folder, *written)) == classes


def test_a_word_among_numbers_is_pointed_out(folder):
    assert "but also about 1" in read(labelled(folder, "0", "1", "about 1"))[1]


def test_a_models_labels_match_either_spelling_of_a_number():
    assert match_labels(["1", "2.0", "3"], ["1.0", "2"]) == {"1": 0, "2.0": 1}


def test_groups_are_one_in_either_spelling_and_none_where_missing(folder):
    rows = "path,label,group,split\n1.jpg,a,100,train\n2.jpg,b,NA,train\n3.jpg,b,NA,val\n"
    write(folder, {"l.csv": rows})
    assert [entry.group for entry in list_labelled(folder / "l.csv", print)] == ["100", None, None]
    with pytest.raises(InvalidInput, match="group '100' in both"):
        read(write(folder, {"l.csv": rows + "4.jpg,a,100.0,val\n"}) / "l.csv")
    with pytest.raises(InvalidInput, match="group '1045' in both"):
        read(write(folder, {"l.csv": rows + "4.jpg,a,1045,val\n5.jpg,a,1 045,test"}) / "l.csv")


@pytest.mark.parametrize(
    "content",
    [
        "path,label,split\n1.jpg,cat,train\n2.jpg,a ship,train\nTotal,2,\n",
        "label,id\ncat,1\na ship,2\nTotal,3\n",
        "path,cat,a ship\n1.jpg,1.0,0.0\n2.jpg,,TRUE\nSum,1,1\n",
        ",image_id,class\n0,1.0,cat\n1,002,a ship\n",
        "Bild;Klasse\n1.jpg;cat\n2.jpg;a ship\n1.jpg;cat\n2.jpg;a ship\n",
        "cat,1.jpg\na ship,2.jpg\n",
        "March,,,,,\n1.jpg,cat,0,0,9,9\n2.jpg,a ship,0,0,9,9\n",
        "# March\n1.jpg   cat\r\n2.jpg\ta ship\n\n",
        "1.jpg cat 0 0 9 9\n2.jpg a ship\n",
        "path label\n1.jpg cat\n2.jpg a ship\n",
        "1,cat\n2,a ship\n",
        "C:\\Users\\me\\1.JPG,cat\n/home/me/2.jpg,a ship\n",
        "url,label\nhttps://example.org/a/1.jpg?key=2.jpg,cat\ngs://b/2.jpg,a ship\n",
    ],
)
def test_a_list_in_any_usual_shape(folder, content):
    found, _ = read(write(folder, {"l.txt": content}) / "l.txt")
    assert [own[:2] for own in found] == [("1.jpg", "cat"), ("2.jpg", "a ship")]


def test_a_list_of_paths_is_not_taken_for_class_names(folder):
    write(folder, {"a.txt": "1.jpg 0\n2.jpg 1\n", "b.txt": "tabby cat\nship\n"})
    assert (is_class_list(folder / "a.txt"), is_class_list(folder / "b.txt")) == (False, True)


def test_a_lost_image_is_not_replaced_by_another_of_its_name(tmp_path):
    write(tmp_path, {"cat/1.jpg": "", "cat/2.jpg": "", "dog/1.jpg": "", "train/3.jpg": ""})
    paths = [f"/gone/{name}" for name in ("cat/1.jpg", "cat/2.jpg", "dog/1.jpg", "dog/2.jpg")]
    write(tmp_path, {"l.csv": as_csv(*([path, path.split("/")[2]] for path in paths))})
    entries = list_labelled(tmp_path / "l.csv", print)
    assert [entry.path.exists() for entry in entries].count(False) == 1
    assert all(entry.path.parent.name == entry.label for entry in entries)

    write(tmp_path, {"test/1.jpg": "", "test/2.jpg": "", "test.csv": "id,label\n1,a\n2,b\n3,c\n"})
    found, notes = read(tmp_path / "test.csv")
    assert [label for _, label, _ in found] == ["a", "b"]
    assert "line 4" in notes


CARD = (
    "---\ndataset_info:\n- features:\n  - name: label\n    dtype: {class_label: {names: %s}}\n---"
)


@pytest.mark.parametrize(
    ("labels", "files"),
    [
        (["0", "1"], {"classes.txt": "no\r\n10 mm\r\n"}),
        (["1", "2"], {"Classes.TXT": "no\n10 mm\n"}),
        (["1", "2"], {"classes.txt": "2 10 mm\n1 no\n3 other"}),
        (["1", "2"], {"synsets.txt": "other\nno\n10 mm\nmore\n"}),
        (["0.0", "1.0", "-1"], {"README.md": CARD % "[no, 10 mm]"}),
    ],
)
def test_numbers_get_their_names_unless_they_are_a_models_own(folder, labels, files):
    found, _ = read(file := labelled(folder, *labels, **files))
    assert found == [("1.jpg", "no", None), ("2.jpg", "10 mm", None)]
    assert "1" in labels_of(file, ["0", "1", "2"])


LAUGHS = '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><annotations>&b;</annotations>'


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"l.csv": "1.jpg,1\n2.jpg,2", "classes.txt": "a\nb\nc"}, "0 or 1"),
        ({"l.csv": "1.jpg,0\n2.jpg,7", "classes.txt": "a\nb"}, "label 7, for which"),
        ({"l.csv": "1.jpg,0", "README.md": CARD % ("[" * 600)}, "cannot be read"),
        ({"l.csv": "1.jpg,0", "README.md": CARD % ("a" * 300_000)}, "too long"),
        ({"l.csv": "path,a,b\n1.jpg,1,1\n2.jpg,1,1\n3.jpg,0,1"}, "Most images have several"),
        ({"l.txt": "1.jpg 0 1 0\n2.jpg 1 0 0"}, "Most images have several"),
        ({"l.csv": "path,a,b\n1.jpg,1,0\n2.jpg,0,1\n3.jpg,0.4,0"}, "line 4 has '0.4'"),
        ({"l.csv": "path,label,label\n1.jpg,a,b"}, "different classes"),
        ({"l.csv": "annotation_id,choice,image,label\n1,a,1.jpg,b"}, "label and choice"),
        ({"l.csv": "file_name,note\n1.jpg,A cat.\n2.jpg,A ship."}, "Rename that one"),
        ({"l.txt": "1.jpg cat train\n2.jpg cat test"}, "look like splits"),
        ({"l.csv": "image,choice\n/data/upload/1/abc.jpg,a"}, "None of the images.*abc.jpg"),
        ({"l.json": '{"images": [], "annotations": []}'}, "not a list of objects"),
        ({"l.json": '[{"data": {}, "annotations": 1}]'}, "item 1 is not a Label Studio task"),
        ({"l.jsonl": '{"path": "1.jpg", "label": 1}\r\n\r\n{"path'}, "line 3 is not valid JSON"),
        ({"l.json": "[" * 100_000}, "recursion limit"),
        ({"l.json": json.dumps([{str(n): 1} for n in range(999)])}, "over 200 fields"),
        ({"l.csv": "path,label" + "," * 20_000}, "over 10,000 cells"),
        ({"l.csv": "a " * 600_000}, "a line has over"),
        ({"l.xml": "<annotations>" + "<a>" * 100_000}, "nested over 32"),
        ({"l.xml": LAUGHS}, "DOCTYPE"),
        ({"l.xml": "<annotation/>"}, "CVAT for images"),
        ({"l.tar.gz": ""}, "Unpack it first"),
    ],
)
def test_an_unclear_or_outsize_file_is_refused_with_its_cause(folder, files, words):
    with pytest.raises(InvalidInput, match=words):
        read(write(folder, files) / next(iter(files)))


def test_a_file_over_the_limits_is_refused_before_it_is_parsed(folder, monkeypatch):
    with (folder / "l.json").open("wb") as file:
        file.truncate(text.MOST_BYTES + 1)
    with pytest.raises(InvalidInput, match="over the limit"):
        read(folder / "l.json")
    monkeypatch.setattr(text, "MOST_ITEMS", 10)
    with pytest.raises(InvalidInput, match="over 10 lines or items"):
        read(write(folder, {"l.json": "[" + "{}," * 11}) / "l.json")


TASKS = [
    {
        "data": {"image": f"/data/upload/1/0123abcd-{name}"},
        "annotations": [{"result": [{"from_name": "choice", "value": {"choices": [name[0]]}}]}],
    }
    for name in NAMES[:2]
]
RECORDS = [{"file_name": name, "label": 0, "group": 1, "split": "val"} for name in NAMES[:2]]
SOUND = {
    "metadata.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "train.json": json.dumps(TASKS),
    "_classes.csv": "filename, a, b\n1.jpg, 1, 0\n2.jpg, 0, 1\n",
    "train.txt": "1.jpg 0\n2.jpg 1\n",
    "train.csv": "id,label\n1,1.0\n2,1E+00\n",
    "annotations.xml": '<annotations><image name="1.jpg" subset="Test"><tag label="a"/></image>'
    "</annotations>",
    "README.md": CARD % "{'0': a, '1': b}",
    "classes.txt": "0 a\n1 b\n",
}
PIECES = [b'"', b"\n", b",", b" ", b"/", b"..", b"[", b"{", b"&", b"*", b"\\u0000", b"9" * 5000]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return write(tmp_path_factory.mktemp("fuzzing"), NAMES[:2])


def read_or_refuse(scratch, name, content):
    """Reads the file by itself and by its folder. Returns how many of the two gave entries."""
    files = {name: content}
    if name in ("README.md", "classes.txt"):
        files[name := "metadata.jsonl"] = SOUND["metadata.jsonl"]
    write(scratch, files)
    count = 0
    try:
        for source in (scratch / name, scratch):
            with suppress(InvalidInput):
                assert all(entry.label for entry in list_labelled(source, len))
                count += 1
    finally:
        for own in files:
            (scratch / own).unlink()
    return count


@pytest.mark.parametrize("name", SOUND)
def test_any_damage_to_a_file_is_read_or_refused(scratch, name):
    assert read_or_refuse(scratch, name, SOUND[name]) == 2

    @settings(max_examples=50)
    @given(altered_bytes(SOUND[name].encode(), PIECES))
    def check(content):
        read_or_refuse(scratch, name, content)

    check()


@settings(max_examples=80)
@given(altered_json(TASKS) | altered_json(RECORDS) | altered_json({"1.jpg": "a", "2.jpg": {}}))
def test_any_json_is_read_or_refused(scratch, document):
    read_or_refuse(scratch, "train.json", json.dumps(document))
