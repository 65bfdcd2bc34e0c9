import contextlib
import csv
import io
import json
import os
import unicodedata

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.pictures import samples
from tests.support.running import run_cli
from trustlora.cli.formats import WRITERS

IMAGES = samples(40)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/deeper").mkdir(parents=True)
    for number, image in enumerate(IMAGES):
        (tmp_path / f"photos/deeper/{number:02}.png").write_bytes(image)
    (tmp_path / "photos/notes.txt").touch()
    return tmp_path / "photos"


def test_a_folder_gets_the_answers_that_the_service_gives(photos, model_folder, client):
    options = ("--model", model_folder, "--alpha", 0.25, "--max-risk", 0.06, "--format", "jsonl")
    finished = run_cli("predict", photos, *options)
    assert finished.code == 0
    client.policy(alpha=0.25, max_risk=0.06)
    rows = map(json.loads, finished.out.splitlines())
    for row, served in zip(rows, client.predict(*IMAGES)["results"], strict=True):
        assert row["score"] == pytest.approx(served["score"], abs=1e-3)
        assert all(row[field] == served[field] for field in ("label", "decision", "threshold"))


def test_odd_file_names_stay_text_and_a_bad_file_fails_alone(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRUSTLORA_MODEL", str(model_folder))
    names = ["=1+1.png", 'a,"b".png', "[red]x.png", "\x1b[2J.png", os.fsdecode(b"\xff.png"), "bad"]
    for name in names:
        (tmp_path / name).write_bytes(b"text" if name == "bad" else IMAGES[0])

    finished = run_cli("predict", *names, "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(finished.out)))
    assert finished.code == 1
    assert [row["path"] for row in rows[:4]] == ["'=1+1.png", *names[1:3], "\\x1b[2J.png"]
    assert [row["label"] for row in rows] == ["blue"] * 5 + [""]
    assert "Not an image" in rows[-1]["error"]

    table = run_cli("predict", *names).out
    assert "[red]x.png" in table
    assert "\x1b" not in table
    assert len(table.splitlines()) == 7


@pytest.mark.parametrize(
    ("options", "word"),
    [
        (["missing.png"], "missing.png does not exist"),
        (["--alpha", "7"], "alpha"),
        (["--max-risk", "0.0001"], "cannot be certified"),
        (["--model", "nowhere"], "not a model folder"),
    ],
)
def test_bad_input_gets_one_line(photos, model_folder, options, word):
    finished = run_cli("predict", photos, "--model", model_folder, *options)
    assert (finished.code, finished.out, finished.err.count("\n")) == (1, "", 1)
    assert word in finished.err


def as_csv(text):
    answer = {"path": text, "label": text, "score": -1.5, "reason": None}
    with contextlib.redirect_stdout(io.StringIO()) as out:
        WRITERS["csv"]([answer, {"path": text, "error": {"message": text}}])
    return out.getvalue()


def spreadsheet_cells(output, separator):
    """The cells of an importer that honours quotes across lines, and of one that does not."""
    for lines in (io.StringIO(output), *([line] for line in output.splitlines())):
        for row in csv.reader(lines, delimiter=separator):
            yield from (unicodedata.normalize("NFKC", cell).lstrip() for cell in row)


@pytest.mark.parametrize("separator", ",;\t|")
@given(st.text(',;\t|\n\r\u2028" x=+-@\uff1d\uff0b\uff0d\uff20', max_size=8))
@example("x;=4+4;.png")
@example('x;"=4+4";.png')
@example("x| @SUM(4)|.png")
@example("x\t=4+4\t.png")
@example("x\n-4+4,+4,.png")
@example("\uff1d4+4;\uff0b4.png")
def test_no_separator_gives_a_spreadsheet_a_formula(separator, text):
    cells = set(spreadsheet_cells(as_csv(text), separator)) - {"-1.5"}
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


@pytest.mark.parametrize("separator", " :")
@pytest.mark.parametrize("formula", ["=4+4", '"=4+4"', "@SUM(4)", "-4+cmd|x!A0"])
def test_nor_does_splitting_on_spaces_or_colons(separator, formula):
    cells = spreadsheet_cells(as_csv(separator.join(["x", formula, ".png"])), separator)
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


@pytest.mark.parametrize(
    "name",
    ["cat - copy (2).png", "me @home+1.png", "52.1,-0.3.png", 'a;b|"c".png', "é\n猫=1.png"],
)
def test_a_csv_parser_gets_ordinary_names_and_numbers_unchanged(name):
    answer, failure = csv.DictReader(io.StringIO(as_csv(name)))
    assert answer["path"] == answer["label"] == failure["error"] == name
    assert (answer["score"], answer["reason"]) == ("-1.5", "")


def test_only_a_cell_with_a_separator_is_quoted():
    assert as_csv("a.png").splitlines()[1] == "a.png,a.png,,,,-1.5,,,,"
    assert as_csv("x;=4+4;.png").splitlines()[1].startswith(""""x;'=4+4;.png",""")
