import pytest

from trustlora.datasets.folders import find_classes, find_images
from trustlora.errors import InvalidInput


def test_strays_are_passed_over_and_link_loops_end(tmp_path):
    names = ["cat/a.JPG", "cat/more/b.png", "cat/.DS_Store", "cat/._a.JPG", "cat/notes.txt"]
    for name in [*names, "__MACOSX/c.png", ".git/d.png", "empty/Thumbs.db"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "cat/more/loop").symlink_to(tmp_path / "cat")
    expected = [tmp_path / name for name in names[:2]]
    assert find_images(tmp_path) == expected
    assert find_classes(tmp_path) == {"cat": expected}


def test_a_flat_folder_has_no_classes(tmp_path):
    (tmp_path / "a.png").touch()
    with pytest.raises(InvalidInput, match="its own folder"):
        find_classes(tmp_path)
