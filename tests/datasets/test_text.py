"""How the bytes of a CSV file or a list of class names become text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trustlora.datasets.class_names import read_class_names
from trustlora.datasets.samples import CAT, shipped_photo
from trustlora.datasets.text import read_text
from trustlora.errors import InvalidInput

MARK = "\ufeff"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("text") / "names.txt"


def read(file, content):
    file.write_bytes(content)
    notes = []
    return read_text(file, notes.append), notes


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0" + MARK)))
def test_valid_utf_8_is_never_read_as_anything_else(file, text):
    assert read(file, text.encode()) == (text, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["é\nñ", "猫\n犬\n", "✓\r\n🙂", "a\n\ufffd"])
def test_a_byte_order_mark_decides_and_is_dropped(file, encoding, text):
    assert read(file, (MARK + text).encode(encoding)) == (text, [])


@pytest.mark.parametrize("text", ["é\nñ", "œuf\n€\n", "path,label\na.png,Größe\n"])
def test_windows_1252_is_read_and_pointed_out(file, text):
    found, (note,) = read(file, text.encode("cp1252"))
    assert found == text
    assert "as cp1252" in note


@pytest.mark.parametrize(
    "content",
    [
        shipped_photo(CAT).read_bytes(),
        "cat\ndog\n".encode("utf-16-le"),
        "cat\ndog\n".encode("utf-16")[:-1],
        "ねこ、いぬ。\nとり、さかな。\n".encode("shift_jis"),
        b"cat\ndog\x81\n",
    ],
    ids=["a photo", "UTF-16 with no mark", "cut short", "Shift JIS", "a stray byte"],
)
def test_any_other_file_is_refused_with_the_cure(file, content):
    with pytest.raises(InvalidInput, match=r"not a text file.*UTF-8"):
        read(file, content)


@pytest.mark.parametrize("content", [b"", MARK.encode()])
def test_an_empty_file_is_refused_for_what_it_lacks(file, content, caplog):
    file.write_bytes(content)
    with pytest.raises(InvalidInput, match="two class names"):
        read_class_names(file, print)
    assert not caplog.records
